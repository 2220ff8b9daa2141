#pragma once

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "kernels/cuda/numbers.cuh"

// Warp-wide tensor-core steps. In a fragment, lane 4g + q holds columns 2q and 2q + 1 of row g of
// each 8 x 8 square.
namespace ternd::cuda {

// sum[16, 8] += a[16, 16] b[8, 16]^T. The squares of `a` and `sum` go down first, then across.
template <class Half>
__device__ void Mma16x8x16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using Atom = std::conditional_t<kIsF16<Half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Atom::fma(sum[0], sum[1], sum[2], sum[3], a[0], a[1], a[2], a[3], b0, b1, sum[0], sum[1], sum[2],
            sum[3]);
}

// sum[16, 8] += a[16, 8] b[8, 8]^T, on operands cut to 11 bits. Lane 4g + q holds columns q and
// q + 4 of the operands.
__device__ inline void Mma16x8x8Tf32(float (&sum)[4], const float (&a)[4], float b0, float b1) {
  auto bits = [](float x) { return __float_as_uint(x); };
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(sum[0], sum[1], sum[2], sum[3], bits(a[0]), bits(a[1]),
                                           bits(a[2]), bits(a[3]), bits(b0), bits(b1), sum[0],
                                           sum[1], sum[2], sum[3]);
}

// Loads four squares of 16-bit values from shared memory. Lane 8i + r names row r of square i.
template <bool kTranspose = false>
__device__ uint4 LoadSquares(const void* row) {
  using Atom = std::conditional_t<kTranspose, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  uint4 squares;
  Atom::copy(*static_cast<const cute::uint128_t*>(row), squares.x, squares.y, squares.z, squares.w);
  return squares;
}

}  // namespace ternd::cuda
