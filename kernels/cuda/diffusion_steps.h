#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/core/views.h"
#include "kernels/cuda/runtime.h"

// Backend::Silu() and Backend::FillNoise().
namespace ternd::cuda {

absl::Status LaunchSilu(const Matrix& x, const Queue& queue);
absl::Status LaunchNoise(uint64_t seed, const Matrix& out, const Queue& queue);

}  // namespace ternd::cuda
