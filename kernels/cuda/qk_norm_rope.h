#pragma once

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

// Applies `qk` in place to the q and k columns of the BF16 `qkv`, for any even head size. It serves
// the head sizes that the projection's epilogue does not.
absl::Status LaunchQkNormRope(const QkNormRope& qk, const Matrix& qkv, const Queue& queue);

}  // namespace ternd::cuda
