#include "kernels/cpu/simd/softmax.h"

#include <algorithm>
#include <limits>

#include "kernels/core/portable.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/softmax.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/exp2-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

// The keys that one query sees. Each kind replaces the values of the others, from `key` on.
struct EveryKey {
  EveryKey(const SoftmaxBlock& /*block*/, int64_t /*query*/) {}

  static HWY_INLINE Vector<float> Select(int64_t /*key*/, Vector<float> seen, float /*hidden*/) {
    return seen;
  }
};

struct SomeKeys {
  SomeKeys(const SoftmaxBlock& block, int64_t query)
      : bits(block.visible + query * block.visible_stride) {}

  HWY_INLINE Vector<float> Select(int64_t key, Vector<float> seen, float hidden) const {
    const auto word = hn::Set(kU32, bits[key / kStripWidth] >> (key % kStripWidth));
    const auto visible = hn::TestBit(word, hn::Shl(hn::Set(kU32, 1), hn::Iota(kU32, 0)));
    return hn::IfThenElse(hn::RebindMask(kF32, visible), seen, hn::Set(kF32, hidden));
  }

  const Word* bits;
};

template <class Keys>
HWY_INLINE float Largest(const float* scores, int64_t keys, Keys visible) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  auto load = [&](int64_t key)
                  HWY_ATTR { return visible.Select(key, hn::Load(kF32, scores + key), kLowest); };
  auto left = hn::Set(kF32, kLowest);
  auto right = left;
  int64_t key = 0;
  for (; key + 2 * kLanes <= keys; key += 2 * kLanes) {
    left = hn::Max(left, load(key));
    right = hn::Max(right, load(key + kLanes));
  }
  for (; key < keys; key += kLanes) {
    left = hn::MaskedMaxOr(left, hn::FirstN(kF32, keys - key), left, load(key));
  }
  return hn::ReduceMax(kF32, hn::Max(left, right));
}

// Writes one query's weights, and returns their sum.
template <Encoding Kind, class Keys>
HWY_INLINE float Weigh(const float* scores, int64_t keys, Keys visible, float largest, float factor,
                       Word* out) {
  auto sum = hn::Zero(kF32);
  auto weigh = [&](int64_t key) HWY_ATTR {
    const auto below = hn::Sub(hn::Load(kF32, scores + key), hn::Set(kF32, largest));
    return visible.Select(key, Exp2(hn::Mul(below, hn::Set(kF32, factor))), 0);
  };
  auto weigh_last = [&](int64_t key) HWY_ATTR {
    return hn::IfThenElseZero(hn::FirstN(kF32, std::max<int64_t>(keys - key, 0)), weigh(key));
  };
  auto keep = [&](int64_t key, Vector<float> left, Vector<float> right) HWY_ATTR {
    sum = hn::Add(sum, hn::Add(left, right));
    if constexpr (Kind == Encoding::kBf16) {
      const auto both = hn::OrderedDemote2To(Tag<hwy::bfloat16_t>(), left, right);
      hn::Store(hn::BitCast(kU32, both), kU32, out + key / 2);
    } else {
      hn::Store(hn::BitCast(kU32, left), kU32, out + key);
      hn::Store(hn::BitCast(kU32, right), kU32, out + key + kLanes);
    }
  };
  int64_t key = 0;
  for (; key + 2 * kLanes <= keys; key += 2 * kLanes) keep(key, weigh(key), weigh(key + kLanes));
  for (; key < RoundUp(keys, kStripWidth); key += 2 * kLanes) {
    keep(key, weigh_last(key), weigh_last(key + kLanes));
  }
  return hn::ReduceSum(kF32, sum);
}

// Makes `largest` the point that a query's weights are measured from, if it is a new high.
HWY_INLINE void Raise(const SoftmaxBlock& block, int64_t query, float largest) {
  RunningSoftmax& running = block.running[query];
  if (running.sum == 0) {
    running.largest = largest;
  } else if (largest > running.largest) {
    const auto shrink = Exp2(hn::Set(kF32, (running.largest - largest) * block.factor));
    running = {largest, running.sum * hn::GetLane(shrink)};
    float* const totals = block.totals + query * block.totals_width;
    for (int64_t i = 0; i < block.totals_width; i += kLanes) {
      hn::Store(hn::Mul(hn::Load(kF32, totals + i), shrink), kF32, totals + i);
    }
  }
}

template <Encoding Kind, class Keys>
HWY_NOINLINE HWY_FLATTEN void WeighAs(const SoftmaxBlock block) {
  // Working one query ahead hides the latency of finding the largest score.
  float largest = Largest(block.scores, block.keys, Keys(block, 0));
  for (int64_t query = 0; query < block.queries; ++query) {
    const float* const scores = block.scores + query * block.scores_stride;
    Raise(block, query, largest);
    if (query + 1 < block.queries) {
      largest = Largest(scores + block.scores_stride, block.keys, Keys(block, query + 1));
    }
    RunningSoftmax& running = block.running[query];
    running.sum += Weigh<Kind>(scores, block.keys, Keys(block, query), running.largest,
                               block.factor, block.weights + query * block.weights_stride);
  }
}

template <class Keys>
void WeighKeys(const SoftmaxBlock& block) {
  if (block.encoding == Encoding::kBf16) {
    WeighAs<Encoding::kBf16, Keys>(block);
  } else {
    WeighAs<Encoding::kF32, Keys>(block);
  }
}

void WeighScores(const SoftmaxBlock& block) {
  if (block.visible == nullptr) {
    WeighKeys<EveryKey>(block);
  } else {
    WeighKeys<SomeKeys>(block);
  }
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(WeighScores);
void WeighScores(const SoftmaxBlock& block) { HWY_DYNAMIC_DISPATCH(WeighScores)(block); }

}  // namespace ternd::cpu
#endif
