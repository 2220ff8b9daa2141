#pragma once

#include "kernels/cuda/attention/softmax.cuh"

namespace ternd::cuda {

// `Inner`'s weights, for an F16 product that must keep F32's range. It applies any TokenSteps, and
// gives each row's weights a unit that suits F16. The methods are as in Softmax.
//
// Most steps are 1. A softmax row that sees no other keeps the unit 1, and so gets the same bits
// from a tile whether or not its warp takes the short way through it.
template <class Inner, int kKeys>
class Stepped {
 public:
  static constexpr bool kHstu = Inner::kHstu, kNeedsManyRegisters = true;

  __device__ Stepped(const LaneRows& rows, const float (&scales)[2])
      : rows_(rows), inner_(rows, {scales[0] * QueryStep(0), scales[1] * QueryStep(1)}) {}

  // The lanes of a warp fetch the steps of a tile between them.
  __device__ void Expect(const KeyTile& tile) {
    if (!has_steps()) return;
    const Heads& k = rows_.args.step.k;
    const Sequence& sequence = rows_.task.sequence;
    const int64_t head = (sequence.batch_entry * k.heads + rows_.task.key_head) * k.tokens;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int64_t key = sequence.first_key + tile.first_key + i * kWarp + Lane();
      key_steps_[i] = steps().k[head + min(key, k.tokens - 1)];
      value_steps_[i] = steps().v[head + min(key, k.tokens - 1)];
    }
  }

  template <bool kFirst, int, class Shrink, class Emit>
  __device__ void Weigh(float (&scores)[kKeys / 2], const VisibleKeys<kKeys>& keys, Shrink shrink,
                        Emit emit) {
    if (Uniform(AnyIsNotOne(key_steps_))) Apply(key_steps_, scores);
    const bool has_value_steps = Uniform(AnyIsNotOne(value_steps_));
    bool plain[2] = {};
    if constexpr (kHstu) {
      inner_.template Weigh<kFirst, kKeys>(
          scores, keys, shrink, [&](int i, float a, float b) { scores[i] = a, scores[i + 1] = b; });
    } else if (has_value_steps || (!kFirst && Uniform(AnyIsNotOne(unit_)))) {
      SoftmaxInPlace<kFirst>(scores, keys, shrink, plain);
    } else {
      unit_[0] = unit_[1] = 1;
      return inner_.template Weigh<kFirst, kKeys>(scores, keys, shrink, emit);
    }
    if (has_value_steps) Apply(value_steps_, scores);
    RaiseUnits(scores, plain, shrink);
    const float per_unit[2] = {Inverse(unit_[0]), Inverse(unit_[1])};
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
  // HSTU needs the units for F16 inputs too, which have no steps.
  __device__ bool has_steps() const { return !kHstu || steps().k != nullptr; }

  __device__ float QueryStep(int row) const {
    if (!has_steps()) return 1;
    const Heads& q = rows_.args.step.q;
    const Sequence& sequence = rows_.task.sequence;
    const int64_t head = (sequence.batch_entry * q.heads + rows_[row].head) * q.tokens;
    return steps().q[head + sequence.first_query + rows_[row].query];
  }

  template <int kCount>
  __device__ bool AnyIsNotOne(const float (&numbers)[kCount]) const {
    bool any = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) any |= numbers[i] != 1;
    return has_steps() && any;
  }

  // The step of score i. The whole warp calls it.
  __device__ static float StepOf(const float (&fetched)[kPerLane], int i) {
    return __shfl_sync(kAllLanes, fetched[KeyOfBit(BitOf(i), 0) / kWarp],
                       KeyOfBit(BitOf(i), Lane() % kQuad));
  }

  __device__ static void Apply(const float (&fetched)[kPerLane], float (&scores)[kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (RowOf(i) != 0) continue;
      const float step = StepOf(fetched, i);
      scores[i] *= step;
      scores[i + 2] *= step;
    }
  }

  // Also says which rows keep the unit 1. In the others, a change of level goes into the unit.
  template <bool kFirst, class Shrink>
  __device__ void SoftmaxInPlace(float (&scores)[kKeys / 2], const VisibleKeys<kKeys>& keys,
                                 Shrink shrink, bool (&plain)[2]) {
    KeyBits<kKeys> stepped = 0;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (RowOf(i) == 0 && StepOf(value_steps_, i) != 1) stepped |= KeyBits<kKeys>{1} << BitOf(i);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      plain[row] = ReduceLanes<kQuad>(stepped & keys.bits[row], std::bit_or()) == 0 &&
                   (kFirst || unit_[row] == 1);
    }
    auto change_level = [&](const float (&factors)[2]) {
      shrink({plain[0] ? factors[0] : 1, plain[1] ? factors[1] : 1});
#pragma unroll
      for (int row = 0; row < 2; ++row) unit_[row] *= plain[row] ? 1 : factors[row];
    };
    inner_.template Weigh<kFirst, kKeys>(scores, keys, change_level, [](int, float, float) {});
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = inner_.Weight(scores[i], i);
  }

  template <class Shrink>
  __device__ void RaiseUnits(const float (&weights)[kKeys / 2], const bool (&plain)[2],
                             Shrink shrink) {
    constexpr float kLimit = 0x1p15F;
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(weights[i]));
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top =
          ReduceLanes<kQuad>(fmaxf(largest[2 * row], largest[2 * row + 1]), Largest{});
      const float before = unit_[row];
      unit_[row] = plain[row] ? 1 : fmaxf(before, PowerOfTwoStep(top, kLimit));
      factors[row] = unit_[row] == before ? 1 : before * Inverse(unit_[row]);
    }
    if (Uniform(factors[0] != 1 || factors[1] != 1)) shrink(factors);
  }

  LaneRows rows_;
  Inner inner_;
  float key_steps_[kPerLane] = {}, value_steps_[kPerLane] = {};
  float unit_[2] = {};
};

}  // namespace ternd::cuda
