#pragma once

#include <cstdint>

#include "kernels/core/steps.h"
#include "kernels/cpu/packed_head.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/ops/visibility.h"

namespace ternd::cpu {

// Up to kRowMultiple queries of one head against a block of keys. Both count from the first of
// their sequence.
struct Tile {
  int64_t head;
  int64_t first_query, queries;
  int64_t first_key, keys;
};

// A range outside which none of these queries sees a key.
KeyRange ReachOfQueries(const AttendStep& step, const Sequence& sequence, int64_t first,
                        int64_t count);

// Which keys of a tile each of its queries sees.
class VisibleTile {
 public:
  VisibleTile(const AttendStep& step, const Sequence& sequence, const Tile& tile);

  // The run of the tile's keys outside which no query sees any. It starts on a strip.
  int64_t first() const { return first_; }
  int64_t count() const { return count_; }

  // Each query's set of keys from first() on, kBlockStrips apart. Null if all see the whole run.
  const Word* sets() const { return whole_ ? nullptr : &sets_[0][first_ / kStripWidth]; }

  // The keys that a query sees in one strip of the run, counted from the tile's first strip.
  Word Seen(int64_t query, int64_t strip) const;

 private:
  void FindRun(int64_t queries);

  int64_t first_ = 0, count_ = 0;
  bool whole_ = true;
  Word sets_[kRowMultiple][kBlockStrips];
};

}  // namespace ternd::cpu
