#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/core/portable.h"
#include "kernels/core/views.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda::sm90 {

inline constexpr int kMaxHeadDim = 256;
// TMA needs rows that start on multiples of 16 bytes.
inline constexpr int kHeadDimMultiple = 8;

// What multiplies each query, and each head of k and of v, to give the true values. All or none.
struct HeadSteps {
  const float *q = nullptr, *k = nullptr, *v = nullptr;
};

// Keys and values in 8 bits, for fast mode.
struct QuantizedKv {
  static constexpr int kDim = 128, kKeys = 128;
  // Eight more rows hold a 1 for each key, so that the product also adds up the weights.
  static constexpr int kValueRows = kDim + 8;

  // Both matrices are swizzled already.
  struct alignas(256) Keys {
    std::byte matrix[kKeys * kDim];  // int8, less a vector that the whole head shares.
    float key_step, value_step;
  };
  struct Values {
    std::byte matrix[kValueRows * kKeys];  // FP8, transposed.
  };
  struct Tile {
    Keys keys;
    Values values;
  };

  static int64_t Tiles(const Heads& k) { return k.batch * k.heads * CeilDiv(k.tokens, kKeys); }

  Tile* tiles = nullptr;  // [batch, heads, tiles of keys]
};

// out = softmax(scale * q k^T) v. q, k and v are F16 or BF16, `dim` is a multiple of
// kHeadDimMultiple, and `scale` is not negative.
struct AttentionArgs {
  Heads q, k, v, out;
  float scale;
  HeadSteps steps;
};

absl::Status LaunchAttention(const AttentionArgs& args, const Queue& queue);

// The two launches of fast mode, for `dim` equal to QuantizedKv::kDim.
absl::Status LaunchQuantizeKv(const Heads& k, const Heads& v, const QuantizedKv& kv,
                              const Queue& queue);
absl::Status LaunchAttention(const AttentionArgs& args, const QuantizedKv& kv, const Queue& queue);

}  // namespace ternd::cuda::sm90
