#include "kernels/cpu/simd/weigh.h"

#include <algorithm>
#include <limits>

#include "kernels/core/portable.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/weigh.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/exp2-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

// The keys that one query sees. Each kind replaces the values of the others, from `key` on.
struct EveryKey {
  EveryKey(const ScoreBlock& /*block*/, int64_t /*query*/) {}

  static HWY_INLINE Vector<float> Select(int64_t /*key*/, Vector<float> seen, float /*hidden*/) {
    return seen;
  }
};

struct SomeKeys {
  SomeKeys(const ScoreBlock& block, int64_t query)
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

// Writes one query's weights, which `formula` gives for a vector of keys, and returns their sum.
template <Encoding Kind, class Keys, class Formula>
HWY_INLINE float WriteWeights(const ScoreBlock& block, int64_t query, Formula formula) {
  const int64_t keys = block.keys;
  const Keys visible(block, query);
  const float* const scores = block.scores + query * block.scores_stride;
  Word* const out = block.weights + query * block.weights_stride;
  auto sum = hn::Zero(kF32);
  auto weigh = [&](int64_t key) HWY_ATTR {
    return visible.Select(key, formula(hn::Load(kF32, scores + key), key), 0);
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
HWY_INLINE void Raise(const SoftmaxRule& rule, int64_t query, float largest) {
  RunningSoftmax& running = rule.running[query];
  if (running.sum == 0) {
    running.largest = largest;
  } else if (largest > running.largest) {
    const auto shrink = Exp2(hn::Set(kF32, (running.largest - largest) * rule.factor));
    running = {largest, running.sum * hn::GetLane(shrink)};
    float* const totals = rule.totals + query * rule.totals_width;
    for (int64_t i = 0; i < rule.totals_width; i += kLanes) {
      hn::Store(hn::Mul(hn::Load(kF32, totals + i), shrink), kF32, totals + i);
    }
  }
}

template <Encoding Kind, class Keys>
HWY_NOINLINE HWY_FLATTEN void WeighAs(const ScoreBlock block, const SoftmaxRule rule) {
  auto largest_of = [&](int64_t query) HWY_ATTR {
    return Largest(block.scores + query * block.scores_stride, block.keys, Keys(block, query));
  };
  // Working one query ahead hides the latency of finding the largest score.
  float largest = largest_of(0);
  for (int64_t query = 0; query < block.queries; ++query) {
    Raise(rule, query, largest);
    if (query + 1 < block.queries) largest = largest_of(query + 1);
    const auto origin = hn::Set(kF32, rule.running[query].largest);
    rule.running[query].sum +=
        WriteWeights<Kind, Keys>(block, query, [&](Vector<float> score, int64_t /*key*/) HWY_ATTR {
          return Exp2(hn::Mul(hn::Sub(score, origin), hn::Set(kF32, rule.factor)));
        });
  }
}

template <Encoding Kind, class Keys>
HWY_NOINLINE HWY_FLATTEN void WeighAs(const ScoreBlock block, const SiluRule rule) {
  auto bias = [&](int64_t query, int64_t key) HWY_ATTR {
    if (rule.bias.data == nullptr || key >= block.keys) return hn::Zero(kF32);
    const float* const first = rule.bias.At(0, 0, query, key);
    if (rule.bias.key_stride == 0) return hn::Set(kF32, *first);
    return hn::LoadN(kF32, first, block.keys - key);
  };
  for (int64_t query = 0; query < block.queries; ++query) {
    WriteWeights<Kind, Keys>(block, query, [&](Vector<float> score, int64_t key) HWY_ATTR {
      return Silu(hn::MulAdd(score, hn::Set(kF32, rule.alpha), bias(query, key)));
    });
  }
}

template <Encoding Kind, class Rule>
void WeighKeys(const ScoreBlock& block, const Rule& rule) {
  if (block.visible == nullptr) {
    WeighAs<Kind, EveryKey>(block, rule);
  } else {
    WeighAs<Kind, SomeKeys>(block, rule);
  }
}

void WeighScores(const ScoreBlock& block, const WeightRule& any_rule) {
  auto weigh = [&](const auto& rule) HWY_ATTR {
    if (block.encoding == Encoding::kBf16) {
      WeighKeys<Encoding::kBf16>(block, rule);
    } else {
      WeighKeys<Encoding::kF32>(block, rule);
    }
  };
  std::visit(weigh, any_rule);
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(WeighScores);
void WeighScores(const ScoreBlock& block, const WeightRule& rule) {
  HWY_DYNAMIC_DISPATCH(WeighScores)(block, rule);
}

}  // namespace ternd::cpu
#endif
