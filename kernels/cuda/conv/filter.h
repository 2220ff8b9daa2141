#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/core/image_steps.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda::conv {

// A block of a filter is one tap of a slab of outputs and a chunk of inputs, in 16 bits, swizzled
// as the tensor cores read it.
inline constexpr int kSlabOutputs = 64;
inline constexpr int kChunkChannels = 64;
inline constexpr int kHalfChunk = kChunkChannels / 2;  // An empty second half is not multiplied.
inline constexpr int kFilterBlockBytes = kSlabOutputs * kChunkChannels * 2;

// A convolution is one product for each of its parts: its groups, or its four phases if it
// upsamples. A filter has the blocks [parts, slabs, depth, chunks, height, width], padded with
// zeros, and then for each output of each slab the F32 step that its weights count in.
struct FilterLayout {
  explicit FilterLayout(const Convolution& convolution)
      : parts(convolution.upsample ? 4 : static_cast<int>(convolution.groups)),
        outputs(static_cast<int>(convolution.outputs / convolution.groups)),
        channels(static_cast<int>(convolution.inputs / convolution.groups)),
        slabs(CeilDiv(outputs, kSlabOutputs)),
        depth(static_cast<int>(convolution.axes[0].kernel)),
        chunks(CeilDiv(channels, kChunkChannels)),
        height(convolution.upsample ? 2 : static_cast<int>(convolution.axes[1].kernel)),
        width(convolution.upsample ? 2 : static_cast<int>(convolution.axes[2].kernel)) {}

  TERND_HOST_DEVICE int slab_blocks() const { return depth * chunks * height * width; }

  // In bytes from the start. Slabs are counted across the parts.
  TERND_HOST_DEVICE int64_t SlabOffset(int slab) const {
    return int64_t{slab} * slab_blocks() * kFilterBlockBytes;
  }
  TERND_HOST_DEVICE int64_t steps_offset() const { return SlabOffset(parts * slabs); }
  int64_t bytes() const {
    return steps_offset() + int64_t{parts} * slabs * kSlabOutputs * SizeOf(DType::kF32);
  }

  int parts;
  int outputs, channels, slabs;  // Of a part.
  int depth, chunks, height, width;
};

// `operands` is F16 or BF16.
absl::Status LaunchPackFilter(const Convolution& convolution, const Matrix& weight, DType operands,
                              std::byte* filter, const Queue& queue);

}  // namespace ternd::cuda::conv
