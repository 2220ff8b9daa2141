#pragma once

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "kernels/core/views.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/split.h"

// Attention's queries, keys and values as the operands of Multiply(), in kF32 or kBf16.
namespace ternd::cpu {

// A block of keys and values stays in the L2 cache while a task's queries pass by.
inline constexpr int64_t kKeyBlock = 512;
inline constexpr int64_t kBlockStrips = kKeyBlock / kStripWidth;

// The extra cache line spreads neighbouring queries over the sets of the cache.
inline constexpr int64_t kScoresStride = kKeyBlock + kLineWords;

// A set of keys is a word for each strip, with a bit for each of its keys.
static_assert(kStripWidth == 8 * sizeof(Word));

constexpr DType TypeOf(Encoding encoding) {
  return encoding == Encoding::kBf16 ? DType::kBF16 : DType::kF32;
}

// A token of one head as a row of words.
struct RowFormat {
  RowFormat(Encoding encoding, int64_t dim)
      : encoding(encoding),
        width(RoundUp(dim, kStripWidth)),
        words(width / ValuesPerWord(encoding)) {}

  // Writes `count` rows of x, negated if asked. Zeros pad the rows, and stand for those past the
  // end.
  void Gather(const Matrix& x, int64_t first, int64_t count, Word* rows, bool negate = false) const;

  Encoding encoding;
  int64_t width;  // The head size, padded to whole strips.
  int64_t words;
};

// The keys and values of one head of one sequence, in memory that the caller owns. Each block has
// the strips of k^T, then those of v, then the set of its withheld keys.
class PackedHead {
 public:
  using Strips = absl::InlinedVector<const Word*, kBlockStrips>;

  // The memory that this many keys take.
  static int64_t Words(const RowFormat& k, const RowFormat& v, int64_t keys) {
    return RoundUp(keys, kStripWidth) * (k.words + v.words) + CeilDiv(keys, kKeyBlock) * kLineWords;
  }

  PackedHead(const RowFormat& k_format, const RowFormat& v_format, const Matrix& k, const Matrix& v,
             Word* memory)
      : k_format_(k_format), v_format_(v_format), k_(k), v_(v), memory_(memory) {}

  Split blocks() const { return {k_.rows, kKeyBlock}; }

  // Fills a block, using kStripWidth `rows` of either format as scratch. A weight of zero does not
  // hide infinity or NaN, so `withhold` packs zeros in place of a value that has either.
  void Pack(int64_t block, bool withhold, Word* rows) const;

  // The right operands for a block's keys from `first`, a multiple of kStripWidth, on.
  Strips Keys(int64_t block, int64_t first, int64_t count) const;
  Strips Values(int64_t block, int64_t first) const;

  // The set of a block's keys whose values were withheld.
  const Word* Withheld(int64_t block) const { return LayoutOf(block).withheld; }

  // totals += weight * a key's value, even if it was withheld.
  void AddValue(int64_t key, float weight, float* totals) const;

 private:
  struct BlockLayout {
    int64_t padded_keys;
    Word *k, *v, *withheld;
    int64_t v_stride;
  };

  BlockLayout LayoutOf(int64_t block) const;

  RowFormat k_format_, v_format_;
  Matrix k_, v_;
  Word* memory_;
};

}  // namespace ternd::cpu
