#pragma once

#include "kernels/cuda/conv/gemm_memory.cuh"
#include "kernels/cuda/numbers.cuh"

namespace ternd::cuda::conv {

// A math thread has two adjacent outputs of two adjacent pixels in each row of a tile.
using TileSums = float[TileShape{}.pixels() / 2];

// The first of this thread's outputs within a slab.
__device__ inline int OutputInSlab() { return threadIdx.x % kWarpgroup / 4 * 2; }

// This thread's part of GemmParams::totals. No other adds to it, so the order is fixed.
__device__ inline float4* TotalsOf(const GemmParams& p, int slab) {
  const int row = blockIdx.x * kTaskSlabs + threadIdx.x / kWarpgroup;
  const int first = row * p.totals.channels + slab * kSlabOutputs + OutputInSlab();
  return reinterpret_cast<float4*>(p.totals.data + first);
}

// What is gathered of one output's results.
struct Tally {
  __device__ void Add(float x) {
    total += x;
    squares = fmaf(x, x, squares);
    largest =
        fmaxf(largest, fabsf(fmaf(x, 0, x)));  // Infinity turns into NaN, which is passed over.
  }

  float total = 0, squares = 0;
  float largest = 0;  // Finite magnitude.
};

// Takes one thread's sums to the result, straight from its registers. Eight lanes together write
// 16 outputs of a pixel, which is a whole sector of memory. Make it before the sums, so that
// what it loads has time to arrive.
class TileFinisher {
 public:
  __device__ __forceinline__ TileFinisher(const GemmParams& p, const Task& task, int slab)
      : p_(p), slab_(slab) {
    const Tiling& tiling = p.tiling;
    const Image& out = p.step.out;
    const bool upsample = p.step.convolution.upsample;
    const int output = slab * kSlabOutputs + OutputInSlab(), column = Lane() % 4 * 2;
    const int channel = (upsample ? 0 : task.part * tiling.filter.outputs) + output;
    outputs_ = min(tiling.filter.outputs - output, 2);
    const float* const steps =
        reinterpret_cast<const float*>(p.step.filter + tiling.filter.steps_offset()) +
        task.part * tiling.filter.slabs * kSlabOutputs + output;
    const float factor = p.factor * (p.image_step != nullptr ? *p.image_step : 1);
    for (int i = 0; i < 2; ++i) {
      const float bias = p.step.bias != nullptr && i < outputs_ ? p.step.bias[channel + i] : 0;
      affines_[i] = {factor * steps[i], bias * Inverse(out.step)};
    }

    int pixel = task.tile * p.tile.pixels() + column, row_pixels = kTileWidth;
    const int spacing = upsample ? 2 : 1;
    if (p.tile.patches) {
      const auto [plane, y, x] = tiling.CornerOf(task.tile);
      const int phase = upsample ? task.part : 0, width = spacing * tiling.width;
      pixel = ((plane * tiling.height + y) * spacing + phase / 2) * width + (x + column) * spacing +
              phase % 2;
      row_pixels = spacing * width;
      for (int i = 0; i < 2; ++i) rows_[i] = x + column + i < tiling.width ? tiling.height - y : 0;
    } else {
      const int left = static_cast<int>(out.pixels()) - pixel;
      for (int i = 0; i < 2; ++i) rows_[i] = CeilDiv(left - i, kTileWidth);
    }
    for (int& rows : rows_) rows = outputs_ > 0 ? min(rows, p.tile.height) : 0;
    first_ = pixel * out.channels + channel;
    row_stride_ = row_pixels * out.channels;
    column_stride_ = spacing * static_cast<int>(out.channels);
    if (p.step.residual != nullptr) PrefetchResidual();
  }

  __device__ __forceinline__ void Run(const TileSums& sums) const {
    if (p_.step.to_bytes) return Finish<uint8_t, false>(sums);
    WithType(p_.step.out.dtype, [&]<class T>(T) {
      p_.tiling.filter.outputs % 2 == 0 ? Finish<T, true>(sums) : Finish<T, false>(sums);
    });
  }

 private:
  // The residual is loaded in two halves, the second once there are registers free for it.
  static constexpr int kHalf = kMostTileHeight / 2;

  __device__ const F16* Residual() const { return reinterpret_cast<const F16*>(p_.step.residual); }

  // A warpgroup's outputs are 128 bytes of each pixel, and its threads share out the rows.
  __device__ __forceinline__ void PrefetchResidual() const {
    const int row = OutputInSlab() / 2;
    const F16* const at = Residual() + first_ + row * row_stride_;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (row < rows_[i]) asm volatile("prefetch.global.L2 [%0];" ::"l"(at + i * column_stride_));
    }
  }

  template <bool kPaired>
  __device__ __forceinline__ void LoadResidual(int first_row,
                                               uint32_t (&pairs)[kMostTileHeight][2]) const {
    if (p_.step.residual == nullptr) return;
    const F16* line = Residual() + first_ + first_row * row_stride_;
#pragma unroll
    for (int row = first_row; row < first_row + kHalf; ++row, line += row_stride_) {
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        if (row >= rows_[column]) continue;
        const F16* const at = line + column * column_stride_;
        pairs[row][column] = kPaired ? *reinterpret_cast<const uint32_t*>(at)
                                     : __half_as_ushort(at[0]) | __half_as_ushort(at[outputs_ - 1])
                                                                     << 16;
      }
    }
  }

  template <class T, bool kPaired>
  __device__ __forceinline__ void Store(float2 x, bool inside, T* at) const {
    auto convert = [](float value) {
      if constexpr (std::is_same_v<T, uint8_t>) {
        return ColourByte(value);
      } else {
        return static_cast<T>(value);
      }
    };
    if constexpr (!kPaired) {
      const T first = convert(x.x), second = convert(x.y);
      if (inside) at[0] = first;
      if (inside && outputs_ > 1) at[1] = second;
    } else if constexpr (std::is_same_v<T, float>) {
      if (inside) *reinterpret_cast<float2*>(at) = x;
    } else {
      const uint32_t pair = Pack<T>(x.x, x.y);
      if (inside) *reinterpret_cast<uint32_t*>(at) = pair;
    }
  }

  // In one pass that leaves the sums alone: ptxas spills them if they change between branches.
  template <class T, bool kPaired>
  __device__ __forceinline__ void Finish(const TileSums& sums) const {
    uint32_t residual[kMostTileHeight][2] = {};
    Tally tallies[2];
    T* line = reinterpret_cast<T*>(p_.step.out.data) + first_;
#pragma unroll
    for (int row = 0; row < kMostTileHeight; ++row, line += row_stride_) {
      if (row >= kLeastTileHeight && row % kTileHeightStep == 0 && row == p_.tile.height) break;
      if (kIsF16<T> && (row == 0 || row == kHalf / 2)) LoadResidual<kPaired>(2 * row, residual);
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const bool inside = row < rows_[column];
        float2 x{fmaf(sums[4 * row + column], affines_[0].scale, affines_[0].shift),
                 fmaf(sums[4 * row + 2 + column], affines_[1].scale, affines_[1].shift)};
        if constexpr (kIsF16<T>) {
          const float2 old = Unpack<F16>(residual[row][column]);
          x = {x.x + old.x, x.y + old.y};
        }
        Store<T, kPaired>(x, inside, line + column * column_stride_);
        if constexpr (kIsF16<T>) {
          tallies[0].Add(inside ? x.x : 0);
          tallies[1].Add(inside ? x.y : 0);
        }
      }
    }
    if constexpr (kIsF16<T>) Report(tallies);
  }

  __device__ __forceinline__ void Report(const Tally (&tallies)[2]) const {
    ReportOverflow<F16>(fmaxf(tallies[0].largest, outputs_ > 1 ? tallies[1].largest : 0),
                        p_.f16_overflow);
    if (p_.totals.data == nullptr) return;
    auto of_tile = [](float part) { return ReduceLanes<4>(part, Sum{}); };
    const float4 all{of_tile(tallies[0].total), of_tile(tallies[0].squares),
                     of_tile(tallies[1].total), of_tile(tallies[1].squares)};
    if (Lane() % 4 == 0) atomicAdd(TotalsOf(p_, slab_), all);
  }

  const GemmParams& p_;
  int slab_;
  int outputs_;        // How many of its two exist.
  Affine affines_[2];  // From a sum of each to its stored value.
  int rows_[2];        // How many lie inside the image, for each of its columns.
  int64_t first_, row_stride_;
  int column_stride_;
};

}  // namespace ternd::cuda::conv
