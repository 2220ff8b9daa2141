#pragma once

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/weights.h"

namespace ternd::cuda {

inline constexpr int kFewTokens = 16;

// out = x W^T for an accurate operand of at most kFewTokens, where reading W takes all the time.
absl::Status LaunchFewTokens(const Operand& x, const WeightView& weight, const Matrix& out,
                             const Queue& queue);

}  // namespace ternd::cuda
