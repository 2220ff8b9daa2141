#pragma once

#include <cstdint>

#include "kernels/cpu/simd/multiply.h"

// From rows of words to the strips of a Product's B.
namespace ternd::cpu {

// kStripWidth rows of `words` each, a multiple of kLineWords, become the columns of one strip.
void TransposeToStrip(const Word* rows, int64_t words, Word* strip);

// Spreads consecutive rows of `width` values, as many rows as a word holds, over strips that lie
// `strip_stride` apart: one word of each column. For kF32 and kBf16.
void InterleaveToStrips(Encoding encoding, const Word* rows, int64_t width, Word* first_strip,
                        int64_t strip_stride);

// Makes a word of each kStripWidth flags, with a bit for each that is not zero, lowest first.
void FlagsToBits(const uint8_t* flags, int64_t count, Word* bits);

}  // namespace ternd::cpu
