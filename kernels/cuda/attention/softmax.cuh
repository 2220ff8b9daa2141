#pragma once

#include <cfloat>

#include "kernels/cuda/attention/visible_keys.cuh"
#include "kernels/cuda/numbers.cuh"

// The ways in which scores become weights: Softmax here, Silu, and Stepped around either.
namespace ternd::cuda {

// A lane's two rows of a task: `first` and the eighth after it.
struct LaneRows {
  const AttentionArgs& args;
  const AttentionTask& task;
  int first;

  __device__ TaskRow operator[](int row) const { return args.plan.Row(task, first + 8 * row); }
};

// How much of a tile Weigh() looks at before it chooses a unit for the weights.
enum class Preview : uint8_t {
  kNothing,  // It keeps the unit, and starts again if that turns out too small.
  kFewKeys,  // The same, for a task's first tile, which has no unit to keep.
  kAllKeys,  // It emits each weight once, and does not read its score again.
};

// Works through a row one tile of keys at a time. Weights stay below 2^kTopExponent.
//
// They are relative to a score that may lag kHeadroom octaves behind the best so far. So most tiles
// need no search for their best score: the sum of their weights shows that none was too large.
template <int kTopExponent, int kHeadroom, int kPolynomialEvery = 0>
class Softmax {
 public:
  static constexpr bool kHstu = false, kManyRegisters = false;

  // The factors are kept from zero and infinity, since they meet hidden scores.
  __device__ Softmax(const LaneRows& /*rows*/, const float (&scales)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factor_[row] = fminf(fmaxf(scales[row] * kLog2E, FLT_MIN), FLT_MAX);
    }
  }

  // Called while the scores of a tile are being computed.
  template <int kKeys>
  __device__ void Expect(const VisibleKeys<kKeys>& /*keys*/) {}

  // Calls `emit(i, a, b)` with the weights of scores i and i + 1. If their unit changes, it first
  // calls `shrink(factors)` with what brings each row's earlier sums to the new one.
  template <Preview kPreview, int kKeys, class Shrink, class Emit>
  __device__ void Weigh(float (&scores)[kKeys / 2], const VisibleKeys<kKeys>& keys, Shrink shrink,
                        Emit emit) {
    keys.Hide(scores, -INFINITY);
    if (kPreview == Preview::kFewKeys) RaiseLevels<8>(scores, [](const float (&)[2]) {});
    float added[2];
#pragma unroll 1
    for (bool raise = kPreview == Preview::kAllKeys;; raise = true) {
      if (raise) RaiseLevels<kKeys / 2>(scores, shrink);
      added[0] = added[1] = 0;
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 2) {
        const float a = Weight(scores[i], i), b = Weight(scores[i + 1], i + 1);
        added[RowOf(i)] += a + b;
        emit(i, a, b);
      }
      if (raise || !Uniform(fmaxf(added[0], added[1]) > (1 << kTopExponent))) break;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) total_[row] += added[row];
  }

  // Ends a row, and returns what multiplies its weighted sum.
  __device__ float Finish(int row) {
    total_[row] = ReduceLanes<kQuad>(total_[row], Sum{});
    return total_[row] == 0 ? 0 : Inverse(total_[row]);
  }

  // Of a row that has ended; see Partials.
  __device__ double Level(int row) const {
    return fma(double{level_[row]}, double{factor_[row]}, double{__log2f(total_[row])});
  }

 private:
  __device__ float Weight(float score, int i) const {
    const float exponent = fmaf(score, slope_[RowOf(i)], offset_[RowOf(i)]);
    const bool spares_unit = kPolynomialEvery > 0 && i % kPolynomialEvery == kPolynomialEvery - 1;
    return spares_unit ? Exp2ByPolynomial(exponent) : Exp2(exponent);
  }

  // To the best of the first `kCount` scores.
  template <int kCount, class Shrink>
  __device__ void RaiseLevels(const float* scores, Shrink shrink) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float best = ReduceLanes<kQuad>(fmaxf(top[2 * row], top[2 * row + 1]), Largest{});
      const float level = fmaxf(level_[row], best);
      const bool has_seen = level > -INFINITY;
      factors[row] = has_seen ? Exp2((level_[row] - level) * factor_[row]) : 1;
      total_[row] *= factors[row];
      level_[row] = level;
      // Past 2^20 the rounding of the offset could overflow a weight. By then the scores' own
      // rounding has left nothing but their order, which a smaller slope keeps.
      const float slope = fminf(factor_[row], 0x1p20F * Inverse(fabsf(level)));
      // Until a row has seen a key, any that it sees is too heavy.
      slope_[row] = has_seen ? slope : FLT_MIN;
      offset_[row] = has_seen ? kTopExponent - kHeadroom - level * slope : FLT_MAX;
    }
    shrink(factors);
  }

  float factor_[2];
  float level_[2] = {-INFINITY, -INFINITY};
  float slope_[2], offset_[2];
  float total_[2] = {};  // Of this lane's columns.
};

}  // namespace ternd::cuda
