#pragma once

#include "kernels/cuda/attention/softmax.cuh"

namespace ternd::cuda {

// HSTU's weights. The methods are as in Softmax.
class Silu {
 public:
  static constexpr bool kHstu = true, kNeedsManyRegisters = false;

  __device__ Silu(const LaneRows& rows, const float (&scales)[2])
      : rows_(rows), half_scales_{scales[0] / 2, scales[1] / 2} {}

  __device__ void Expect(const KeyTile& /*tile*/) {}

  template <bool kFirst, int kKeys, class Shrink, class Emit>
  __device__ void Weigh(float (&scores)[kKeys / 2], const VisibleKeys<kKeys>& keys,
                        Shrink /*shrink*/, Emit emit) {
    float scales[2] = {half_scales_[0], half_scales_[1]};
    if (hstu().bias.data != nullptr) {
      ScaleAndAddBias(scores, keys);
      scales[0] = scales[1] = 1;
    }
    keys.Hide(scores, 0);
    auto weight = [&](int i) { return SiluOfTwice(scores[i] * scales[RowOf(i)]); };
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) emit(i, weight(i), weight(i + 1));
  }

  __device__ float Finish(int row) const {
    if (hstu().query_scales == nullptr) return hstu().out_scale;
    const Sequence& sequence = rows_.task.sequence;
    const int64_t query =
        sequence.batch_entry * rows_.args.step.q.tokens + sequence.first_query + rows_[row].query;
    return hstu().query_scales[query * hstu().query_scale_stride];
  }

  __device__ double Level(int /*row*/) const { return 0; }

 private:
  __device__ const Hstu& hstu() const { return rows_.args.step.hstu; }

  template <int kKeys>
  __device__ void ScaleAndAddBias(float (&scores)[kKeys / 2],
                                  const VisibleKeys<kKeys>& keys) const {
    const ScoresView<float>& bias = hstu().bias;
    const int stride = static_cast<int>(bias.key_stride);
    const int first_key = keys.first_key + KeyOfBit(0, Lane() % kQuad);
    const float* from[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      from[row] = bias.At(rows_.task.sequence.index, rows_[row].head, rows_[row].query, first_key);
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const float added =
          keys.Shows(i) ? __ldg(from[RowOf(i)] + KeyOfBit(BitOf(i), 0) * stride) : 0;
      // Minus infinity is to give no weight, not NaN.
      scores[i] = LargestOrNan(fmaf(added, 0.5F, scores[i] * half_scales_[RowOf(i)]), -FLT_MAX);
    }
  }

  LaneRows rows_;
  float half_scales_[2];
};

}  // namespace ternd::cuda
