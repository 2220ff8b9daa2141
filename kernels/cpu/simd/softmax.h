#pragma once

#include <cstdint>

#include "kernels/cpu/simd/multiply.h"

namespace ternd::cpu {

// One query's softmax over the keys so far.
struct RunningSoftmax {
  float largest = 0;  // Of the scores.
  float sum = 0;      // Of the weights. Zero until there is a key.
};

// The scores of some queries against their next keys.
struct SoftmaxBlock {
  int64_t queries, keys;
  const float* scores;  // Readable up to a multiple of kStripWidth keys.
  int64_t scores_stride;
  float factor;  // Not negative.

  Encoding encoding;  // Of the weights: kF32 or kBf16.
  Word* weights;      // Padded with zeros to a multiple of kStripWidth keys.
  int64_t weights_stride;

  RunningSoftmax* running;  // [queries]
  float* totals;            // [queries, totals_width]: earlier weights times their values.
  int64_t totals_width;     // A multiple of kStripWidth.

  // For each query, a bit for each key that it sees, padded with zeros. Null if all see all.
  const Word* visible;
  int64_t visible_stride;
};

// weight = 2^(factor * (score - largest)). Where `largest` grows, earlier sums shrink to match.
// A hidden key has weight zero, whatever its score.
void WeighScores(const SoftmaxBlock& block);

}  // namespace ternd::cpu
