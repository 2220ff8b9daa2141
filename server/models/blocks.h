#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"
#include "kernels/core/weight.h"

// FLUX.2's two kinds of block. Each projection runs in the precision in which its weight is
// resident.
namespace ternd {

struct SingleBlock {
  Weight proj;    // [3 * width + 2 * mlp_width, width]: q, k, v, MLP gate, MLP value.
  Weight out;     // [width, width + mlp_width]: attention, then MLP.
  Tensor norm_q;  // [head_dim]
  Tensor norm_k;  // [head_dim]
};

// Text and image tokens have weights of their own, and meet in the attention.
struct DoubleBlock {
  struct Stream {
    Weight qkv;      // [3 * width, width]
    Weight out;      // [width, width]
    Weight mlp_in;   // [2 * mlp_width, width]: gate, then value.
    Weight mlp_out;  // [width, mlp_width]
    Tensor norm_q;   // [head_dim]
    Tensor norm_k;   // [head_dim]
  };

  Stream text, image;
};

// F32 vectors of the stream's width, in a backend's memory.
struct Modulation {
  // Three that lie end to end.
  static Modulation At(const float* first, int64_t width) {
    return {first, first + width, first + 2 * width};
  }

  const float *shift, *scale, *gate;
};

// For one stream of a double block.
struct DoubleModulation {
  static constexpr int64_t kVectors = 6;

  static DoubleModulation At(const float* first, int64_t width) {
    return {Modulation::At(first, width), Modulation::At(first + 3 * width, width)};
  }

  Modulation attention, mlp;
};

// The residual stream, and what all the blocks that run on it share.
struct BlockStream {
  static constexpr int64_t kMaxHeadDim = 256;
  // With fewer keys to average over, attention passes on so much of the error of 8-bit projections
  // that 20 blocks come too near their bound of 5.5%: 5.7% at 65 tokens, 4.8% at 1536.
  static constexpr int64_t kFewestFastTokens = 384;

  // Each queues a valid block.
  absl::Status Run(Backend& backend, const SingleBlock& block, const Modulation& modulation) const;
  absl::Status Run(Backend& backend, const DoubleBlock& block, const DoubleModulation& text,
                   const DoubleModulation& image) const;

  Matrix values;  // F32 [tokens, width], with at least one token.
  int64_t num_heads;
  float eps;
  const float *cos, *sin;   // [tokens, head_dim / 2]
  Precision precision;      // Of the attention.
  int64_t text_tokens = 0;  // They come first.
};

// Each returns InvalidArgument, naming the cause.
absl::Status ValidateStream(const Shape& h, int64_t num_heads, float eps, const Shape& cos,
                            const Shape& sin);
absl::Status ValidateBlock(const SingleBlock& block, const std::string& field, int64_t width,
                           int64_t head_dim);
absl::Status ValidateBlock(const DoubleBlock& block, const std::string& field, int64_t width,
                           int64_t head_dim);

// Returns Unimplemented, with the reason, if that device could never run these blocks.
absl::Status CheckBlockSupport(const DeviceInfo& device, absl::Span<const SingleBlock> singles,
                               absl::Span<const DoubleBlock> doubles);

struct BlockPrecision {
  Precision weights, attention;
};

BlockPrecision ChooseBlockPrecision(const Device& device, Precision wanted, int64_t tokens,
                                    int64_t head_dim, absl::Span<const SingleBlock> singles,
                                    absl::Span<const DoubleBlock> doubles);

}  // namespace ternd
