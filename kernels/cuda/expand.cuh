#pragma once

#include <cstdint>

#include "kernels/cuda/numbers.cuh"

// From the words of a PackedGroup to 16-bit tensor-core operands.
namespace ternd::cuda {

// Pair `i` of a word as -2, 0 or +2. In F16 and BF16 alike, those differ in the top two bits alone.
__device__ inline uint32_t ExpandPair(uint32_t codes, int i) {
  return (codes << (14 - 2 * i)) & 0xc000c000;
}

// The left operand for the 16 columns of `step`, from the words of a thread's two rows.
__device__ inline void ExpandCodes(uint2 codes, int step, uint32_t (&a)[4]) {
  a[0] = ExpandPair(codes.x, 2 * step);
  a[1] = ExpandPair(codes.y, 2 * step);
  a[2] = ExpandPair(codes.x, 2 * step + 1);
  a[3] = ExpandPair(codes.y, 2 * step + 1);
}

// The scales of a thread's two rows in one group.
template <class Half>
class GroupScales {
 public:
  __device__ explicit GroupScales(uint32_t packed) {
    const float2 scales = Unpack<F16>(packed);
    rows_[0] = Pack<Half>(scales.x, scales.x);
    rows_[1] = Pack<Half>(scales.y, scales.y);
  }

  // Turns the result of ExpandCodes() into weights.
  __device__ void Apply(uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<Pair<Half>&>(a[i]) *= reinterpret_cast<const Pair<Half>&>(rows_[i % 2]);
    }
  }

 private:
  uint32_t rows_[2];
};

}  // namespace ternd::cuda
