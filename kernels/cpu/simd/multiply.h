#pragma once

#include <cstdint>
#include <limits>

#include "absl/types/span.h"

// The one matrix product that projections and attention are built from.
namespace ternd::cpu {

// Consecutive values along the summed axis, as many as fit 32 bits. Every dot-product instruction
// takes one word from each operand for each sum, so all encodings share their layouts and loops.
using Word = uint32_t;

enum class Encoding : uint8_t {
  kF32,
  kBf16,
  kInt16,  // Sums must fit 32 bits.
  kInt8,   // A is unsigned and B is signed. C holds 32-bit integers, which may wrap.
};

constexpr int ValuesPerWord(Encoding encoding) {
  if (encoding == Encoding::kF32) return 1;
  return encoding == Encoding::kInt8 ? 4 : 2;
}

// B is cut into strips of this many columns, each laid out as [words][kStripWidth].
inline constexpr int64_t kStripWidth = 32;

// Kernels take rows in groups whose size divides this, so A and C need room for the whole of the
// last group. The spare rows may hold anything.
inline constexpr int64_t kRowMultiple = 32;

// A cache line. Every row and strip starts on one, and except in kF32 the summed axis ends on one.
inline constexpr int64_t kLineWords = 16;

// C = A B, or C += A B.
struct Product {
  Encoding encoding;
  int64_t rows, words;
  const Word* a;
  int64_t a_stride;
  absl::Span<const Word* const> strips;
  float* c;
  int64_t c_stride;
  bool accumulate = false;

  // For kInt16: a sum is multiplied by the steps of its row and of its column.
  const float* row_steps = nullptr;
  const float* column_steps = nullptr;

  // Hints of what is not in the cache yet: A, and the strips that the next product will take.
  bool a_is_cold = false;
  absl::Span<const Word* const> next_strips;

  // Later columns of C may be left as they are.
  int64_t wanted_columns = std::numeric_limits<int64_t>::max();
};

// A row of C depends only on that row of A, not on its place or on the number of rows.
void Multiply(const Product& product);

// The dot products that this processor has fast instructions for. All encodings work everywhere.
struct DotProducts {
  bool bf16, int8;
  bool amx;  // Tiles, which make kBf16 and kInt8 several times as fast as the others.
};

DotProducts NativeDotProducts();

}  // namespace ternd::cpu
