#pragma once

#include <cstdint>

#include "kernels/core/portable.h"

// Fast mode, as every backend computes it. A row of either operand of x W^T
//
//   1. has the signs of some columns flipped, so that a common offset cannot become one spike;
//   2. is multiplied, in blocks, by Sylvester's Hadamard matrix, which spreads outliers evenly;
//   3. is scaled so that its largest magnitude is 127, and rounded to the nearest integer.
//
// Steps 1 and 2 multiply every dot product by the block size and change it no further, so the
// sum of 8-bit products times the two rows' steps, over the block size, estimates x W^T.
namespace ternd {

inline constexpr int kMaxRotationBlock = 1024;
inline constexpr float kLargestInt8 = 127.0F;
// A longer row has a larger maximum, and so a coarser step: at 2^17 columns the error is 1.54%.
inline constexpr int64_t kMostFastColumns = int64_t{1} << 15;

// The largest power of two, up to 1024, that divides `columns`, itself a multiple of 128.
TERND_HOST_DEVICE constexpr int RotationBlock(int64_t columns) {
  const int64_t lowest_bit = columns & -columns;
  return lowest_bit < kMaxRotationBlock ? static_cast<int>(lowest_bit) : kMaxRotationBlock;
}

// Bit i says whether column 32 * word + i is flipped. The pattern repeats every 1024 columns.
TERND_HOST_DEVICE constexpr uint32_t FlippedColumns(int64_t word) {
  uint32_t bits = static_cast<uint32_t>(word % (kMaxRotationBlock / 32) + 1) * 0x9e3779b9U;
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits ^ (bits >> 16);
}

}  // namespace ternd
