#pragma once

#include <cstdint>
#include <variant>

#include "kernels/core/views.h"
#include "kernels/cpu/simd/multiply.h"

// From attention's scores to the weights of the values.
namespace ternd::cpu {

// The scores of some queries against their next keys.
struct ScoreBlock {
  int64_t queries, keys;
  const float* scores;  // Readable up to a multiple of kStripWidth keys.
  int64_t scores_stride;

  Encoding encoding;  // Of the weights: kF32 or kBf16.
  Word* weights;      // Padded with zeros to a multiple of kStripWidth keys.
  int64_t weights_stride;

  // For each query, a bit for each key that it sees, padded with zeros. Null if all see all.
  const Word* visible;
  int64_t visible_stride;
};

// One query's softmax over the keys so far.
struct RunningSoftmax {
  float largest = 0;  // Of the scores.
  float sum = 0;      // Of the weights. Zero until there is a key.
};

// weight = 2^(factor * (score - largest)). Where `largest` grows, earlier sums shrink to match.
struct SoftmaxRule {
  float factor;             // Not negative.
  RunningSoftmax* running;  // [queries]
  float* totals;            // [queries, totals_width]: earlier weights times their values.
  int64_t totals_width;     // A multiple of kStripWidth.
};

// weight = silu(alpha * score + bias).
struct SiluRule {
  float alpha;
  ScoresView<float> bias;  // From the block's first score on, if there is one.
};

using WeightRule = std::variant<SoftmaxRule, SiluRule>;

// A hidden key has weight zero, whatever its score.
void WeighScores(const ScoreBlock& block, const WeightRule& rule);

}  // namespace ternd::cpu
