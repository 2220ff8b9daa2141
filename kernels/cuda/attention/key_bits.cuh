#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/launch.cuh"

// Four lanes, a quad, share two rows of a tensor-core product. Lane q of them holds columns 2q and
// 2q + 1 of every eight: those of the first row, and then those of the second.
namespace ternd::cuda {

inline constexpr int kQuad = 4;

// The row of element `i` of a lane's sums, and which of the lane's columns it is in.
__device__ constexpr int RowOf(int i) { return i / 2 % 2; }
__device__ constexpr int BitOf(int i) { return i / 4 * 2 + i % 2; }

// One bit for each key of a tile that a lane holds.
template <int kKeys>
using KeyBits = std::conditional_t<(kKeys <= 32 * kQuad), uint32_t, uint64_t>;

__device__ constexpr int KeyOfBit(int bit, int quad_lane) {
  return bit / 2 * 8 + quad_lane * 2 + bit % 2;
}
__device__ constexpr int BitOfKey(int key) { return key / 8 * 2 + key % 2; }
__device__ constexpr int QuadLaneOfKey(int key) { return key % 8 / 2; }

// This lane's keys before `end`, which may lie outside the tile.
template <int kKeys>
__device__ KeyBits<kKeys> BitsBefore(int end) {
  const int past_first = min(max(end - KeyOfBit(0, Lane() % kQuad), 0), kKeys);
  const int count = past_first / 8 * 2 + min(past_first % 8, 2);
  return static_cast<KeyBits<kKeys>>((uint64_t{1} << count) - 1);
}

}  // namespace ternd::cuda
