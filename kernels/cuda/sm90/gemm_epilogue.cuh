#pragma once

#include <variant>

#include "kernels/core/steps.h"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/qk_norm_rope.cuh"
#include "kernels/cuda/sm90/gemm.h"
#include "kernels/cuda/sm90/gemm_tiling.h"
#include "kernels/cuda/sm90/pipeline.cuh"

// The math warps leave a tile's sums in shared memory, token by token in 16 bits, and go on to the
// next tile. Other warps scale them, apply the epilogue and write them out meanwhile.
namespace ternd::cuda::sm90 {

inline constexpr int kStagedTokenBytes = kTileRows * 2;

// Transposes one math warp's sums into the staging buffer.
template <class Mainloop, class T, int kCount>
__device__ void Stage(const T (&sum)[kCount], int warp, std::byte* staging) {
  auto pair = [&](int i) {
    return Pack<typename Mainloop::Staged>(Mainloop::ToFloat(sum[i]),
                                           Mainloop::ToFloat(sum[i + 1]));
  };
  const int token = Lane() / 16 * 8 + Lane() % 8, row = warp * 16 + Lane() / 8 % 2 * 8;
  std::byte* to = staging + Swizzled(token, row * 2, kStagedTokenBytes);
#pragma unroll
  for (int i = 0; i < kCount; i += 8, to += kTokenUnit * kStagedTokenBytes) {
    cute::SM90_U16x8_STSM_T::copy(pair(i), pair(i + 2), pair(i + 4), pair(i + 6),
                                  *reinterpret_cast<cute::uint128_t*>(to));
  }
}

struct EpilogueParams {
  Epilogue epilogue;
  Operand x;
  WeightView weight;
  int* f16_overflow;
};

// One warp's share, as `worker` of `workers`, of finishing a staged tile. In fast mode three warps
// must keep up with the tensor cores, so a block's epilogues do not branch on the token.
template <class Half>
class TileFinisher {
 public:
  __device__ TileFinisher(const EpilogueParams& params, const GemmTile& tile,
                          const std::byte* staging, int worker, int workers)
      : p_(params), tile_(tile), staging_(staging), worker_(worker), workers_(workers) {}

  __device__ __forceinline__ void Run() const {
    if (first_row() >= p_.weight.rows) return;
    if (const auto* residual = std::get_if<GatedResidualEpilogue>(&p_.epilogue)) {
      return AddGated(*residual);
    }
    if (const auto* store = std::get_if<StoreEpilogue>(&p_.epilogue)) {
      return WithType(store->out.dtype, [&]<class T>(T) { Store<T>(store->out); });
    }
    const auto& block = *std::get_if<QkvMlpEpilogue>(&p_.epilogue);
    const int width = static_cast<int>(block.qkv.columns) / 3;
    if (first_row() >= 3 * width) return SwiGlu(block.mlp, first_row() - 3 * width);
    if (first_row() >= 2 * width || block.qk.head_dim != kFusedHeadDim) {
      return StoreWhole<BF16>(block.qkv);
    }
    NormRope(block.qk, first_row() < width ? block.qk.norm_q : block.qk.norm_k, block.qkv);
  }

 private:
  struct Token {
    int index;    // In the tile.
    bool repeat;  // Lanes past the last token do that one again.
    float scale;
  };

  // One column of a matrix, at the tile's tokens.
  template <class T>
  struct Column {
    T* first;
    int stride;

    __device__ T* operator[](int token) const { return first + int64_t{token} * stride; }
  };

  template <class T>
  __device__ Column<T> ColumnOf(const Matrix& matrix, int column) const {
    return {reinterpret_cast<T*>(matrix.data) + tile_.first_token * matrix.row_stride + column,
            static_cast<int>(matrix.row_stride)};
  }

  __device__ int first_row() const { return tile_.slabs[0] * kSlabRows; }

  // Calls `finish(token, fetch(token.index))` with kLanes lanes to a token. Fetches go out in
  // batches, because so few warps cannot otherwise hide their latency.
  template <int kLanes, int kBatch, class Fetch, class Finish>
  __device__ void ForEachToken(Fetch fetch, Finish finish) const {
    constexpr int kPerWarp = kWarp / kLanes;
    const int last =
        min(tile_.units * kTokenUnit, static_cast<int>(p_.x.tokens) - tile_.first_token) - 1;
    const bool scaled = p_.x.scales != nullptr;
#pragma unroll 1
    for (int first = worker_ * kBatch * kPerWarp; first <= last;
         first += workers_ * kBatch * kPerWarp) {
      Token tokens[kBatch];
      decltype(fetch(0)) fetched[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int wanted = first + i * kPerWarp + Lane() / kLanes, index = min(wanted, last);
        tokens[i] = {index, wanted > last, scaled ? p_.x.scales[tile_.first_token + index] : 1};
        fetched[i] = fetch(index);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) finish(tokens[i], fetched[i]);
    }
  }

  // The sums of a token from `row` of the tile on.
  template <class Packed = uint4>
  __device__ Packed Staged(int token, int row) const {
    return *reinterpret_cast<const Packed*>(staging_ + Swizzled(token, row * 2, kStagedTokenBytes));
  }

  // Calls `store(to, results)` with eight results at a time.
  template <class T, int kBatch, class Store>
  __device__ void StoreWith(const Matrix& out, Store store) const {
    const int row = Lane() % 16 * Octet::kSize;
    if (first_row() + row >= p_.weight.rows) return;
    const Octet steps = LoadOctet(p_.weight.steps + first_row() + row);
    const Column<T> to = ColumnOf<T>(out, first_row() + row);
    ForEachToken<16, kBatch>([&](int token) { return Staged(token, row); },
                             [&](const Token& token, uint4 staged) {
                               store(to[token.index], Unpack<Half>(staged) * steps * token.scale);
                             });
  }

  template <class T>
  __device__ void StoreWhole(const Matrix& out) const {
    StoreWith<T, 4>(out, [&](T* to, const Octet& x) {
      ReportOverflow<T>(Fold(0, x, LargestFinite{}), p_.f16_overflow);
      StoreOctet(to, x);
    });
  }

  template <class T>
  __device__ void Store(const Matrix& out) const {
    if (out.columns % Octet::kSize == 0) return StoreWhole<T>(out);
    const int count = p_.weight.rows - first_row() - Lane() % 16 * Octet::kSize;
    StoreWith<T, 1>(out, [&](T* to, const Octet& x) { StoreUpTo(to, count, x, p_.f16_overflow); });
  }

  __device__ void NormRope(const QkNormRope& qk, const float* norm, const Matrix& qkv) const {
    struct Angles {
      alignas(16) float cos[4], sin[4];
    };
    const int row = Lane() % 16 * Octet::kSize;
    const Octet steps = LoadOctet(p_.weight.steps + first_row() + row);
    const Octet weights = LoadOctet(norm + row);
    const Column<BF16> to = ColumnOf<BF16>(qkv, first_row() + row);
    const int64_t first_angle = (int64_t{tile_.first_token} * kFusedHeadDim + row) / 2;
    const Column<const float> cos{qk.cos + first_angle, kFusedHeadDim / 2};
    const Column<const float> sin{qk.sin + first_angle, kFusedHeadDim / 2};
    auto fetch = [&](int token) {
      Angles angles;
      reinterpret_cast<float4&>(angles.cos) = *reinterpret_cast<const float4*>(cos[token]);
      reinterpret_cast<float4&>(angles.sin) = *reinterpret_cast<const float4*>(sin[token]);
      return angles;
    };
    ForEachToken<16, 4>(fetch, [&](const Token& token, const Angles& angles) {
      Octet x = Unpack<Half>(Staged(token.index, row)) * steps * token.scale;
      const float squares = Fold(0, x, [](float sum, float value) { return sum + value * value; });
      x = x * weights * InverseRms(ReduceLanes<16>(squares, Sum{}), kFusedHeadDim, qk.eps);
#pragma unroll
      for (int i = 0; i < Octet::kSize; i += 2)
        Turn(x[i], x[i + 1], angles.cos[i / 2], angles.sin[i / 2]);
      StoreOctet(to[token.index], x);
    });
  }

  __device__ void SwiGlu(const Matrix& mlp, int first_column) const {
    struct Rows {
      uint4 gate, value;
    };
    const int row = Lane() % 8 * Octet::kSize;
    const Octet half_gate_steps = LoadOctet(p_.weight.steps + first_row() + row) * 0.5F;
    const Octet value_steps = LoadOctet(p_.weight.steps + tile_.slabs[1] * kSlabRows + row);
    const Column<BF16> to = ColumnOf<BF16>(mlp, first_column + row);
    auto fetch = [&](int token) {
      return Rows{Staged(token, row), Staged(token, kSlabRows + row)};
    };
    ForEachToken<8, 4>(fetch, [&](const Token& token, const Rows& staged) {
      Octet gate = Unpack<Half>(staged.gate) * half_gate_steps * token.scale;
#pragma unroll
      for (float& half : gate.values) half = SiluOfTwice(half);
      StoreOctet(to[token.index], Unpack<Half>(staged.value) * value_steps * token.scale * gate);
    });
  }

  // The add happens in L2, so the warp never waits for the stream. Each element gets one add that
  // is not zero, and so the result does not depend on their order.
  __device__ void AddGated(const GatedResidualEpilogue& residual) const {
    const int row = Lane() * 4, column = first_row() + row;
    const float4 steps = *reinterpret_cast<const float4*>(p_.weight.steps + column);
    const float4 gate = *reinterpret_cast<const float4*>(residual.gate + column);
    const Column<float> stream = ColumnOf<float>(residual.stream, column);
    auto fetch = [&](int token) { return Staged<uint2>(token, row); };
    ForEachToken<kWarp, 8>(fetch, [&](const Token& token, uint2 staged) {
      const float2 a = Unpack<Half>(staged.x), b = Unpack<Half>(staged.y);
      const float scale = token.repeat ? 0 : token.scale;
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(stream[token.index]),
                   "f"(a.x * scale * (steps.x * gate.x)), "f"(a.y * scale * (steps.y * gate.y)),
                   "f"(b.x * scale * (steps.z * gate.z)), "f"(b.y * scale * (steps.w * gate.w)));
    });
  }

  const EpilogueParams& p_;
  const GemmTile tile_;
  const std::byte* staging_;
  int worker_, workers_;
};

}  // namespace ternd::cuda::sm90
