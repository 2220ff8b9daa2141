#pragma once

#include <cstdint>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>
#include <type_traits>
#include <utility>

#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/sm90/tensor_map.h"

// Asynchronous products of a warpgroup: sum[64, N] (+)= a[64, K] b[N, K]^T, where K is 32 bytes.
// Lane 4g + q of warp w holds, in sum[4i] to sum[4i + 3], columns 8i + 2q and 8i + 2q + 1 of row
// 16w + g, and then of row 16w + g + 8.
namespace ternd::cuda::sm90 {

using FP8 = cute::float_e4m3_t;

inline constexpr int kStepBytes = 32;
inline constexpr int kStepsPerTileRow = kTileRowBytes / kStepBytes;

// A swizzled tile in shared memory, as the tensor cores address it.
class TileDescriptor {
 public:
  // `panel_bytes` lie between the 64-column panels of a tile that is read transposed.
  __device__ explicit TileDescriptor(const std::byte* tile, int panel_bytes = 16)
      : low_(cute::cast_smem_ptr_to_uint(tile) >> 4 & 0x3fff | panel_bytes >> 4 << 16) {}

  // For a tile whose runs of eight rows do not follow each other directly.
  __device__ static TileDescriptor WithRunsApart(const std::byte* tile, int run_bytes) {
    TileDescriptor descriptor(tile);
    descriptor.run_bytes_ = run_bytes;
    return descriptor;
  }

  __device__ TileDescriptor operator+(int bytes) const {
    TileDescriptor moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  __device__ uint64_t bits() const {
    constexpr uint64_t kSwizzle128 = 1;
    return low_ | uint64_t{run_bytes_ >> 4} << 32 | kSwizzle128 << 62;
  }

 private:
  uint32_t low_;
  uint32_t run_bytes_ = 8 * kTileRowBytes;
};

template <class T>
using CuteType =
    std::conditional_t<kIsF16<T>, cute::half_t,
                       std::conditional_t<std::is_same_v<T, BF16>, cute::bfloat16_t, T>>;

template <class T, int kColumns, bool kTransposeB = false>
struct Wgmma {
  static constexpr bool kInteger = std::is_same_v<T, int8_t>;
  using Sum = std::conditional_t<kInteger, uint32_t, float>[kColumns / 2];

  // Each starts one product, which replaces `sum` unless `add` is set.
  __device__ static void Start(Sum& sum, const uint32_t (&a)[4], TileDescriptor b, bool add) {
    using Atom = decltype(cute::SM90::GMMA::rs_op_selector<In, In, Out, Shape, kAlongK, kMajorB>());
    Call<Atom>(sum, add, std::make_index_sequence<kColumns / 2>{}, a[0], a[1], a[2], a[3],
               b.bits());
  }

  __device__ static void Start(Sum& sum, TileDescriptor a, TileDescriptor b, bool add) {
    using Atom = decltype(cute::SM90::GMMA::ss_op_selector<In, In, Out, Shape, kAlongK, kMajorB>());
    Call<Atom>(sum, add, std::make_index_sequence<kColumns / 2>{}, a.bits(), b.bits());
  }

 private:
  using In = CuteType<T>;
  using Out = std::conditional_t<kInteger, int32_t, float>;
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::Int<kStepBytes / sizeof(T)>>;
  static constexpr auto kAlongK = cute::SM90::GMMA::Major::K;
  static constexpr auto kMajorB = kTransposeB ? cute::SM90::GMMA::Major::MN : kAlongK;

  template <class Atom, size_t... kIndex, class... Operands>
  __device__ static void Call(Sum& sum, bool add, std::index_sequence<kIndex...>,
                              Operands... operands) {
    Atom::fma(operands..., sum[kIndex]...,
              add ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }
};

// Keeps the compiler from moving uses of these registers across a product's start or end.
template <class T, int kCount>
__device__ void Pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& one : registers) {
    if constexpr (std::is_array_v<T>) {
      Pin(one);
    } else {
      cute::warpgroup_fence_operand(one);
    }
  }
}

// Runs `start`, which starts products, as one batch.
template <class Start>
__device__ void Batch(Start start) {
  cute::warpgroup_arrive();
  start();
  cute::warpgroup_commit_batch();
}

// Waits until at most the newest `kRunning` batches are still running.
template <int kRunning>
__device__ void AwaitBatches() {
  cute::warpgroup_wait<kRunning>();
}

}  // namespace ternd::cuda::sm90
