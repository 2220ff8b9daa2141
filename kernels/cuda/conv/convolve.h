#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/core/image_steps.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/runtime.h"

// The convolution steps, which pick an algorithm.
namespace ternd::cuda {

int64_t FilterBytes(const Convolution& convolution);

absl::Status PackFilter(const Convolution& convolution, const Matrix& weight, std::byte* filter,
                        const Queue& queue);

absl::Status Convolve(const ConvStep& step, Workspace& workspace, const Queue& queue);

}  // namespace ternd::cuda
