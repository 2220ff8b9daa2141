#pragma once

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/weights.h"

namespace ternd::cuda::sm90 {

// A QkvMlpEpilogue normalises and turns heads of this size, which fill a tile. It stores heads of
// other sizes as they are.
inline constexpr int kFusedHeadDim = 128;

// Queues x W^T with its epilogue. `x` and `weight` have the same precision, and an F16 weight
// takes only a scaled F16 operand.
absl::Status LaunchGemm(const Operand& x, const WeightView& weight, const Epilogue& epilogue,
                        const Queue& queue);

}  // namespace ternd::cuda::sm90
