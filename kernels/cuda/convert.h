#pragma once

#include "absl/status/status.h"
#include "kernels/core/views.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

// to = from * sign, in any types and strides. Where `to.dim` is the larger, the rest is zero.
struct ConvertArgs {
  Heads from, to;
  float sign = 1;
};

absl::Status LaunchConvert(const ConvertArgs& args, const Queue& queue);

// From F32 to F16, after dividing each token by a power of two that suits F16's range. Those go to
// `steps`, as [batch, heads, tokens].
absl::Status LaunchNarrow(const ConvertArgs& args, float* steps, const Queue& queue);

// Copies a little pinned memory to the device, in a multiple of 8 bytes. Unlike cudaMemcpyAsync(),
// it leaves no gap between the kernels on either side.
absl::Status LaunchFetch(const void* from, void* to, int64_t bytes, const Queue& queue);

}  // namespace ternd::cuda
