#pragma once

#include "absl/status/status.h"
#include "kernels/core/views.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

// Powers of two, as [batch, heads] or, if `per_token`, as [batch, heads, tokens].
struct F16Steps {
  int64_t Count(const Heads& x) const { return x.batch * x.heads * (per_token ? x.tokens : 1); }

  float* data = nullptr;
  bool per_token = false;
};

// to = from * sign / steps, in any types and strides. Where `to.dim` is the larger, the rest is
// zero.
struct ConvertArgs {
  Heads from, to;
  F16Steps steps;  // Optional.
  float sign = 1;
};

absl::Status LaunchConvert(const ConvertArgs& args, const Queue& queue);

// Finds the steps by which to divide the F32 `x` so that it makes the best use of F16's range.
absl::Status LaunchF16Steps(const Heads& x, const F16Steps& steps, const Queue& queue);

}  // namespace ternd::cuda
