#pragma once

#include <cstdint>

#include "kernels/cpu/simd/multiply.h"
#include "kernels/formats/tq2_0_g128.h"

// Ternary weights as the B of a Product, in which a weight's row is a column of a strip.
namespace ternd::cpu {

// One TernaryBlock from each row of a strip, arranged so that a vector holds one word of many rows.
struct TernaryTile {
  static constexpr int kWords = TernaryBlock::kWeights / 2;  // When expanded to 16 bits.
  static constexpr int kPairsPerCode = 8;

  void SetRow(int64_t row, const TernaryBlock& block);

  uint16_t scales_f16[kStripWidth];
  // Bits 2p and 2p + 1 of each half are pair p's weight in two's complement: -1, 0 or 1. The low
  // half has the even columns.
  Word codes[kWords / kPairsPerCode][kStripWidth];
};
static_assert(sizeof(TernaryTile) == kStripWidth * sizeof(TernaryBlock));

// Writes consecutive tiles out as a strip.
void ExpandToBf16(absl::Span<const TernaryTile> tiles, Word* strip);

// The same in integers whose L2 norm is within kInt16Norm for each row, with each row's step.
// While they are in registers it also computes the first few rows of `product`, for this one strip,
// and returns how many. If that is all of them, `strip` is not written.
int64_t ExpandToInt16AndMultiply(absl::Span<const TernaryTile> tiles, Word* strip, float* steps,
                                 Product product);

}  // namespace ternd::cpu
