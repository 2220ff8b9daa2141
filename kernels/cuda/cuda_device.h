#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/core/device.h"

namespace ternd {

// Returns NotFound where the machine has no GPU that the kernels are built for, or the build has no
// CUDA, and FailedPrecondition, naming the cause, where a fault such as an old driver keeps GPU
// `index` from use.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index);

}  // namespace ternd
