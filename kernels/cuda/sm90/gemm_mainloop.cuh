#pragma once

#include "kernels/cuda/expand.cuh"
#include "kernels/cuda/sm90/gemm_tiling.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/weights.h"

// The two ways to multiply a tile. Weight rows are the rows of the product and tokens its columns,
// and each math warpgroup takes one slab. A stage of the ring holds kWeightBytes of weights, then
// 128 bytes of each token.
namespace ternd::cuda::sm90 {

// Ternary weights, expanded in registers, by 16-bit tokens. A group spans two stages, and all its
// weights come with the first.
template <class Half, class StagedHalf>
struct TernaryMainloop {
  using Element = Half;
  using Staged = StagedHalf;
  static constexpr int kWeightBytes =
      RoundUp<int>(kTileSlabs * sizeof(PackedGroup), kTileAlignment);

  __device__ static int WeightBytesIn(int stage) {
    return stage % 2 == 0 ? kTileSlabs * sizeof(PackedGroup) : 0;
  }

  __device__ static void LoadSlab(const WeightView& weight, const CUtensorMap& /*map*/, int slab,
                                  int stage, int index, Destination to) {
    if (stage % 2 != 0) return;
    const PackedGroup* group = weight.Slab(min(slab, weight.slabs() - 1)) + stage / 2;
    (to + index * sizeof(PackedGroup)).Copy(group, sizeof(PackedGroup));
  }

  // One half of a group is expanded while the tensor cores work on the other.
  template <int kTokens>
  __device__ __forceinline__ static void MultiplyGroup(Ring& ring, int slab, bool first,
                                                       float (&sum)[kTokens / 2]) {
    const int thread = threadIdx.x % kWarpgroup;
    const std::byte* stage = ring.Take();
    const PackedGroup& packed = reinterpret_cast<const PackedGroup*>(stage)[slab];
    const uint4 codes = *reinterpret_cast<const uint4*>(packed.codes[thread]);
    const GroupScales<Half> scales(*reinterpret_cast<const uint32_t*>(packed.scales[thread / 4]));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t a[kStepsPerTileRow][4];
#pragma unroll
      for (int step = 0; step < kStepsPerTileRow; ++step) {
        ExpandCodes(half == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w}, step, a[step]);
        scales.Apply(a[step]);
      }
      Pin(a);
      if (half == 1) stage = ring.Take();
      const bool started = !first || half == 1;
      const TileDescriptor tokens(stage + kWeightBytes);
      Batch([&] {
#pragma unroll
        for (int step = 0; step < kStepsPerTileRow; ++step) {
          Wgmma<Half, kTokens>::Start(sum, a[step], tokens + step * kStepBytes,
                                      started || step > 0);
        }
      });
      AwaitBatches<1>();
      if (started) ring.Release();
    }
  }

  __device__ static void Finish(Ring& ring) {
    AwaitBatches<0>();
    ring.Release();
  }

  __device__ static float ToFloat(float sum) { return sum; }
};

// Dense weights by tokens of the same type, both from shared memory. A group takes a stage for each
// byte of an element.
template <class T, class StagedHalf>
struct DenseMainloop {
  using Element = T;
  using Staged = StagedHalf;
  static constexpr int kSlabBytes = kSlabRows * kTileRowBytes;
  static constexpr int kWeightBytes = kTileSlabs * kSlabBytes;

  __device__ static int WeightBytesIn(int /*stage*/) { return kWeightBytes; }

  __device__ static void LoadSlab(const WeightView& /*weight*/, const CUtensorMap& map, int slab,
                                  int stage, int index, Destination to) {
    (to + index * kSlabBytes).Load(map, stage * kTileRowBytes, slab * kSlabRows);
  }

  template <int kTokens>
  __device__ __forceinline__ static void MultiplyGroup(Ring& ring, int slab, bool first,
                                                       typename Wgmma<T, kTokens>::Sum& sum) {
#pragma unroll
    for (int part = 0; part < int{sizeof(T)}; ++part) {
      const TileDescriptor stage(ring.Take());
      const TileDescriptor weights = stage + slab * kSlabBytes, tokens = stage + kWeightBytes;
      Batch([&] {
#pragma unroll
        for (int step = 0; step < kStepsPerTileRow; ++step) {
          Wgmma<T, kTokens>::Start(sum, weights + step * kStepBytes, tokens + step * kStepBytes,
                                   !first || part > 0 || step > 0);
        }
      });
      // The ring is short, so a stage goes back at once. The other warpgroup fills the gap.
      AwaitBatches<0>();
      ring.Release();
    }
  }

  __device__ static void Finish(Ring& /*ring*/) {}

  __device__ static float ToFloat(uint32_t sum) { return static_cast<int32_t>(sum); }
  __device__ static float ToFloat(float sum) { return sum; }
};

}  // namespace ternd::cuda::sm90
