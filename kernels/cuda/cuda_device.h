#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/core/device.h"

namespace ternd {

// Returns NotFound where the machine has no NVIDIA GPU or the build has no CUDA, and
// FailedPrecondition, naming the cause, where there is one but GPU `index` cannot be used.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index);

}  // namespace ternd
