#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/core/image_steps.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/conv/filter.h"
#include "kernels/cuda/conv/norm.h"
#include "kernels/cuda/runtime.h"

// Copies an image that the GEMM cannot read in place into a form that it can.
namespace ternd::cuda::conv {

// The channels that a group takes up in such an image. TMA needs pixels of whole 16 bytes, and
// what is multiplied must not reach into the next group, whose values may not be finite.
inline int64_t ReadableChannels(const Convolution& convolution) {
  return RoundUp(convolution.inputs / convolution.groups, convolution.groups == 1 ? 8 : kHalfChunk);
}

// The same weights as a convolution that is one tap wide, for an image whose pixels each hold what
// a line of the original's taps would see.
inline Convolution WithMergedTaps(Convolution convolution) {
  convolution.inputs *= convolution.axes[2].kernel;
  convolution.axes[2] = {};
  return convolution;
}

struct RewrittenImage {
  Image image;
  const float* step;  // On the device: what it was divided by to fit F16. May be null, for 1.
};

// The step's input after `activation`, in `dtype`, which is F16 or BF16. Taps are merged only
// without an activation.
absl::StatusOr<RewrittenImage> Rewrite(const ConvStep& step, const Activation& activation,
                                       DType dtype, bool merge_taps, Workspace& workspace,
                                       const Queue& queue);

}  // namespace ternd::cuda::conv
