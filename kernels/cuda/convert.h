#pragma once

#include "absl/status/status.h"
#include "kernels/core/views.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

// to = from * sign / steps[batch, head], in any types and strides. Where `to.dim` is the larger,
// the rest is zero. `steps` may be null.
struct ConvertArgs {
  Heads from, to;
  const float* steps = nullptr;
  float sign = 1;
};

absl::Status LaunchConvert(const ConvertArgs& args, const Queue& queue);

// Fills steps[batch, head] with the power of two by which to divide that head of the F32 `x` so
// that it makes the best use of F16's range.
absl::Status LaunchF16Steps(const Heads& x, float* steps, const Queue& queue);

}  // namespace ternd::cuda
