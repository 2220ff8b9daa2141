#pragma once

#include <cstdint>

#include "kernels/core/steps.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/simd/weigh.h"
#include "kernels/cpu/visible_tile.h"

// Where softmax and HSTU differ, apart from which keys are visible.
namespace ternd::cpu {

// Some tokens of one head of a sequence. `first` counts within the batch entry.
inline Matrix Tokens(const Heads& x, const Sequence& sequence, int64_t head, int64_t first,
                     int64_t count) {
  return {x.At(sequence.batch_entry, head, first), x.dtype, count, x.dim, x.token_stride};
}

// What consecutive queries have gathered from the keys so far.
struct Gathered {
  RunningSoftmax* running;
  float* totals;  // [queries, width]: weights times values.
  int64_t width;  // A multiple of kStripWidth.

  Gathered From(int64_t query) const { return {running + query, totals + query * width, width}; }
};

class AttendRules {
 public:
  explicit AttendRules(const AttendStep& step);

  // Softmax's queries take the scale's sign, so that the largest score has the largest weight.
  bool NegatesQueries() const { return step_.scale < 0 && !step_.hstu.enabled; }

  // For the scores of a tile's visible run.
  WeightRule RuleFor(const Sequence& sequence, const Tile& tile, const VisibleTile& visible,
                     const Gathered& gathered) const;

  // Adds to one query what it gathered from other keys.
  void Merge(const Gathered& from, const Gathered& to) const;

  // Writes the results of `count` queries from `first` on, and spends their totals.
  void Store(Context& context, const Sequence& sequence, int64_t head, int64_t first, int64_t count,
             const Gathered& gathered) const;

 private:
  const AttendStep& step_;
  float factor_;  // From a score to the base-2 logarithm of its weight.
};

}  // namespace ternd::cpu
