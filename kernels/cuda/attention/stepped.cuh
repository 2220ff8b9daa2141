#pragma once

#include "kernels/cuda/attention/softmax.cuh"

namespace ternd::cuda {

// `Inner`'s weights, for an F16 product that must keep F32's range. It applies any TokenSteps, and
// gives each row's weights a unit that suits F16. The methods are as in Softmax.
template <class Inner, int kKeys>
class Stepped {
 public:
  static constexpr bool kHstu = Inner::kHstu, kManyRegisters = true;

  __device__ Stepped(const LaneRows& rows, const float (&scales)[2])
      : rows_(rows), inner_(rows, {scales[0] * QueryStep(0), scales[1] * QueryStep(1)}) {}

  // The lanes of a warp fetch the steps of a tile between them.
  __device__ void Expect(const VisibleKeys<kKeys>& keys) {
    if (steps().k == nullptr) return;
    const Heads& k = rows_.args.step.k;
    const Sequence& sequence = rows_.task.sequence;
    const int64_t head = (sequence.batch_entry * k.heads + rows_.task.key_head) * k.tokens;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int64_t key = sequence.first_key + keys.first_key + i * kWarp + Lane();
      key_steps_[i] = steps().k[head + min(key, k.tokens - 1)];
      value_steps_[i] = steps().v[head + min(key, k.tokens - 1)];
    }
  }

  template <Preview, int, class Shrink, class Emit>
  __device__ void Weigh(float (&scores)[kKeys / 2], const VisibleKeys<kKeys>& keys, Shrink shrink,
                        Emit emit) {
    constexpr float kLimit = 0x1p15F;
    Apply(key_steps_, scores);
    inner_.template Weigh<Preview::kAllKeys, kKeys>(
        scores, keys,
        [&](const float (&factors)[2]) { unit_[0] *= factors[0], unit_[1] *= factors[1]; },
        [&](int i, float a, float b) { scores[i] = a, scores[i + 1] = b; });
    Apply(value_steps_, scores);
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(scores[i]));
    float per_unit[2], factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top =
          ReduceLanes<kQuad>(fmaxf(largest[2 * row], largest[2 * row + 1]), Largest{});
      const float carried = unit_[row];
      unit_[row] = fmaxf(carried, PowerOfTwoStep(top, kLimit));
      per_unit[row] = Inverse(unit_[row]);
      factors[row] = unit_[row] == carried ? 1 : carried * per_unit[row];
    }
    if (Uniform(factors[0] != 1 || factors[1] != 1)) shrink(factors);
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) {
      emit(i, scores[i] * per_unit[RowOf(i)], scores[i + 1] * per_unit[RowOf(i)]);
    }
  }

  __device__ float Finish(int row) { return inner_.Finish(row) * unit_[row]; }
  __device__ double Level(int row) const { return inner_.Level(row); }

 private:
  static constexpr int kPerLane = CeilDiv(kKeys, kWarp);

  __device__ const TokenSteps& steps() const { return rows_.args.steps; }

  __device__ float QueryStep(int row) const {
    if (steps().q == nullptr) return 1;
    const Heads& q = rows_.args.step.q;
    const Sequence& sequence = rows_.task.sequence;
    const int64_t head = (sequence.batch_entry * q.heads + rows_[row].head) * q.tokens;
    return steps().q[head + sequence.first_query + rows_[row].query];
  }

  __device__ void Apply(const float (&fetched)[kPerLane], float (&scores)[kKeys / 2]) const {
    if (steps().k == nullptr) return;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (RowOf(i) != 0) continue;
      const float step = __shfl_sync(kAllLanes, fetched[KeyOfBit(BitOf(i), 0) / kWarp],
                                     KeyOfBit(BitOf(i), Lane() % kQuad));
      scores[i] *= step;
      scores[i + 2] *= step;
    }
  }

  LaneRows rows_;
  Inner inner_;
  float key_steps_[kPerLane] = {}, value_steps_[kPerLane] = {};
  float unit_[2] = {};
};

}  // namespace ternd::cuda
