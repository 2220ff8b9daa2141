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

// Works through a row one tile of keys at a time. Weights stay below 2^kTopExponent.
//
// They are relative to a score that may lag kHeadroom octaves behind the best so far. So most tiles
// need no search for their best score: the sum of their weights shows that none was too large.
template <int kTopExponent, int kHeadroom>
class Softmax {
 public:
  static constexpr bool kHstu = false, kNeedsManyRegisters = false;

  // The factors are kept from zero and infinity, since they meet hidden scores.
  __device__ Softmax(const LaneRows& /*rows*/, const float (&scales)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factor_[row] = fminf(fmaxf(scales[row] * kLog2E, FLT_MIN), FLT_MAX);
    }
  }

  // Called before the scores of a tile are computed.
  __device__ void Expect(const KeyTile& /*tile*/) {}

  // Calls `emit(i, a, b)` with the weights of scores i and i + 1. If their unit changes, it first
  // calls `shrink(factors)` with what brings each row's earlier sums to the new one. A later call
  // of `emit` replaces an earlier one. `kFirst` is set for a task's first tile.
  template <bool kFirst, int kKeys, class Shrink, class Emit>
  __device__ void Weigh(float (&scores)[kKeys / 2], const VisibleKeys<kKeys>& keys, Shrink shrink,
                        Emit emit) {
    keys.Hide(scores, -INFINITY);
    if (kFirst) RaiseLevels<8>(scores, {true, true}, [](const float (&)[2]) {});
    float added[2];
    bool heavy[2];
#pragma unroll 1
    for (bool again = false;; again = true) {
      if (again) RaiseLevels<kKeys / 2>(scores, heavy, shrink);
      added[0] = added[1] = 0;
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 2) {
        const float a = Weight(scores[i], i), b = Weight(scores[i + 1], i + 1);
        added[RowOf(i)] += a + b;
        emit(i, a, b);
      }
      heavy[0] = added[0] > (1 << kTopExponent), heavy[1] = added[1] > (1 << kTopExponent);
      if (again || !Uniform(heavy[0] || heavy[1])) break;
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

  // Score i of the latest tile, as Weigh() emitted it.
  __device__ float Weight(float score, int i) const {
    return Exp2(fmaf(score, slope_[RowOf(i)], offset_[RowOf(i)]));
  }

 private:
  // To the best of the first `kCount` scores, in the lanes where a row is `heavy`. Other rows stay
  // as they are, so that their bits do not depend on their neighbours.
  template <int kCount, class Shrink>
  __device__ void RaiseLevels(const float* scores, const bool (&heavy)[2], Shrink shrink) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float best = heavy[row] ? fmaxf(top[2 * row], top[2 * row + 1]) : -INFINITY;
      const float level = fmaxf(level_[row], ReduceLanes<kQuad>(best, Largest{}));
      const bool has_seen = level > -INFINITY;
      factors[row] = has_seen ? Exp2((level_[row] - level) * factor_[row]) : 1;
      total_[row] *= factors[row];
      level_[row] = level;
      // Past 2^20 the rounding of the offset could overflow a weight. By then the scores' own
      // rounding has left nothing but their order, which a smaller slope keeps.
      const float slope = fminf(factor_[row], 0x1p20F * Inverse(fminf(fabsf(level), 0x1p126F)));
      // Until a row has seen a key, any that it sees is too heavy.
      slope_[row] = has_seen ? slope : FLT_MIN;
      offset_[row] = has_seen ? kTopExponent - kHeadroom - level * slope : FLT_MAX;
    }
    shrink(factors);
  }

  static_assert(kHeadroom > 6, "the weights of a lane must be able to add up");

  float factor_[2];
  float level_[2] = {-INFINITY, -INFINITY};
  float slope_[2], offset_[2];
  float total_[2] = {};  // Of this lane's columns.
};

}  // namespace ternd::cuda
