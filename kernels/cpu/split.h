#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/core/portable.h"
#include "kernels/cpu/simd/multiply.h"

namespace ternd::cpu {

// `size` rows or columns in parts of `part`, of which the last may be short.
struct Split {
  int64_t size, part;

  int64_t parts() const { return CeilDiv(size, part); }
  int64_t First(int64_t index) const { return index * part; }
  int64_t Count(int64_t index) const { return std::min(part, size - First(index)); }
};

// Cuts each of `jobs` equal jobs into tasks of at most `most_rows`, so that the last thread
// finishes soonest.
inline Split SplitRows(int64_t rows, int64_t most_rows, int64_t jobs, int threads) {
  // Each task first brings its B into the cache, which takes about as long as this many rows.
  constexpr int64_t kSetUpRows = 48;
  Split best{};
  int64_t best_time = std::numeric_limits<int64_t>::max();
  for (int64_t part = kRowMultiple; part <= most_rows; part += kRowMultiple) {
    const Split split{rows, part};
    const int64_t time = CeilDiv(jobs * split.parts(), threads) * (part + kSetUpRows);
    if (time < best_time) {
      best = split;
      best_time = time;
    }
  }
  return best;
}

}  // namespace ternd::cpu
