#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/portable.h"
#include "kernels/cpu/simd/multiply.h"

namespace ternd::cpu {

inline constexpr int64_t kLineBytes = kLineWords * sizeof(Word);

// The processor does not foresee short rows that lie pages apart. A loop over such rows asks for
// the one this far ahead, which covers the latency of memory.
inline constexpr int64_t kRowsAhead = 6;

inline void PrefetchRow(const std::byte* row, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(row + at);
}

// Draws memory into the L2 cache in equal instalments, since a burst would stall the core.
class Prefetcher {
 public:
  // Does nothing.
  Prefetcher() = default;

  // Covers `words` from `first` in `instalments` calls of Advance(), starting with number `skip`.
  Prefetcher(const Word* first, int64_t words, int64_t instalments, int64_t skip)
      : lines_(CeilDiv(words, instalments * kLineWords)),
        next_(reinterpret_cast<uintptr_t>(first) + skip * lines_ * kLineBytes) {}

  void Advance() {
    for (int64_t i = 0; i < lines_; ++i, next_ += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);  // NOLINT(*-no-int-to-ptr)
    }
  }

 private:
  int64_t lines_ = 0;
  uintptr_t next_ = 0;  // Not a pointer, since it may pass the end of the array.
};

// What the kernel for `height` rows from `row` and one strip fetches, over `steps` calls, so that
// the next rows of A and the next product's strips arrive in time.
class Lookahead {
 public:
  Lookahead(const Product& product, int64_t row, int64_t height, int64_t strip, int64_t steps) {
    if (product.a_is_cold && row + height < product.rows) {
      rows_ = Prefetcher(product.a + (row + height) * product.a_stride, height * product.a_stride,
                         std::ssize(product.strips) * steps, strip * steps);
    }
    if (strip < std::ssize(product.next_strips)) {
      strip_ = Prefetcher(product.next_strips[strip], product.words * kStripWidth,
                          CeilDiv(product.rows, height) * steps, row / height * steps);
    }
  }

  void Advance() {
    rows_.Advance();
    strip_.Advance();
  }

 private:
  Prefetcher rows_, strip_;
};

}  // namespace ternd::cpu
