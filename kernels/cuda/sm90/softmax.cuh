#pragma once

#include <cfloat>

#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace ternd::cuda::sm90 {

// The softmax of a thread's two rows, one tile of keys at a time.
template <class Half>
class OnlineSoftmax {
 public:
  // The factors are kept from zero, since they meet hidden scores.
  __device__ explicit OnlineSoftmax(const float (&log2_scales)[2])
      : factor_{fmaxf(log2_scales[0], FLT_MIN), fmaxf(log2_scales[1], FLT_MIN)} {}

  // Turns scores into weights.
  template <int kCount>
  __device__ void Weigh(float (&scores)[kCount]) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);

    float factor[2], offset[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float best = ReduceLanes<4>(fmaxf(top[2 * row], top[2 * row + 1]), Largest{});
      const float level = (best - level_[row]) * factor_[row] > kHeadroom ? best : level_[row];
      shrink_[row] = Exp2((level_[row] - level) * factor_[row]);
      level_[row] = level;
      // Past 2^20 the rounding of `offset` could overflow a weight. By then the scores' own
      // rounding has left nothing but their order, which a smaller factor keeps.
      factor[row] = fminf(factor_[row], 0x1p20F * Inverse(fabsf(level)));
      offset[row] = kTopExponent - kHeadroom - level * factor[row];
      total_[row] *= shrink_[row];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = Exp2(fmaf(scores[i], factor[RowOf(i)], offset[RowOf(i)]));
      total_[RowOf(i)] += scores[i];
    }
  }

  // Brings sums of earlier weights to the units of the latest ones.
  template <int kCount>
  __device__ void Rescale(float (&sums)[kCount]) const {
    if (__all_sync(kAllLanes, shrink_[0] == 1 && shrink_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= shrink_[RowOf(i)];
  }

  // The sum of a row's weights.
  __device__ float Total(int row) const { return ReduceLanes<4>(total_[row], Sum{}); }

 private:
  // Weights stay below 2 to this power. Many tiny ones can add up, so they get all of F16's range.
  static constexpr float kTopExponent = kIsF16<Half> ? 15 : 0;
  // Weights are relative to a score that may lag this many octaves behind the best so far, so
  // that most tiles need no rescaling.
  static constexpr float kHeadroom = 4;

  float factor_[2];
  float level_[2] = {-INFINITY, -INFINITY};
  float shrink_[2];
  float total_[2] = {};  // Of this thread's columns.
};

}  // namespace ternd::cuda::sm90
