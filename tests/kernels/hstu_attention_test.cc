#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "kernels/ops/visibility.h"
#include "tests/kernels/attention_checks.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/jagged.h"

namespace ternd::test {
namespace {

testing::AssertionResult RangesFollowTheRule(const HstuMask& mask, int64_t length,
                                             int64_t targets) {
  for (int64_t i = 0; i < length; ++i) {
    const auto [earlier, own, later] =
        HstuKeys(mask, {.queries = length, .keys = length, .targets = targets}, i);
    for (int64_t j = 0; j < length; ++j) {
      auto has = [j](KeyRange range) { return range.begin <= j && j < range.end; };
      if ((has(earlier) || has(own) || has(later)) !=
          reference::HstuSees(mask, length, targets, i, j)) {
        return testing::AssertionFailure() << "not at " << i << ", " << j << " of " << length
                                           << " with " << targets << " targets";
      }
    }
  }
  return testing::AssertionSuccess();
}

TEST(HstuMaskTest, RangesAreMetasRuleForEverySmallSequence) {
  for (int64_t i = 0; i < 2 * 7 * 7 * 7; ++i) {
    const HstuMask mask{i % 2 == 0, i / 2 % 7, i / 14 % 7, i / 98};
    for (int64_t length = 1; length <= 12; ++length) {
      for (int64_t targets = 0; mask.contextual_seq_len + targets <= length; ++targets) {
        ASSERT_TRUE(RangesFollowTheRule(mask, length, targets)) << "mask " << i;
      }
    }
  }
}

class HstuAttentionTest : public KernelTest {
 protected:
  HostTensor Normal(Lengths shape, DType dtype = DType::kF32) {
    return reference::NormalTensor(random_, std::move(shape)).As(dtype);
  }

  // Jagged, with two heads.
  HstuInputs Make(const Lengths& lengths, DType dtype = DType::kF32, int64_t dim = 64,
                  int64_t value_dim = 48) {
    const int64_t tokens = Offsets(lengths).back();
    return {.q = Normal({tokens, 2, dim}, dtype),
            .k = Normal({tokens, 2, dim}, dtype),
            .v = Normal({tokens, 2, value_dim}, dtype),
            .seq_offsets = Offsets(lengths),
            .max_seq_len = 2000};
  }

  void ExpectWithinBound(const HstuInputs& in) {
    EXPECT_TRUE(IsNear(Compute(in), Expected(in), in.q.dtype, precision())) << Describe(in);
  }
};

TEST_P(HstuAttentionTest, TakesEachPartOfTheMaskAcrossTiles) {
  for (const bool causal : {true, false}) {
    for (const HstuMask& mask : {HstuMask{causal},
                                 {causal, 40},
                                 {causal, 0, 5},
                                 {causal, 8, 100, 7},
                                 {causal, 3, 30, 600}}) {
      HstuInputs in = Make({1100, 0, 513, 45}, causal ? DType::kBF16 : DType::kF32);
      in.mask = mask;
      in.num_targets = {600, 0, 20, 5};
      ExpectWithinBound(in);
    }
  }
}

TEST_P(HstuAttentionTest, TakesEachHeadSizeAcrossTiles) {
  int turn = 0;
  for (const auto& [dim, value_dim] : {std::pair{8, 16},
                                       {32, 32},
                                       {64, 64},
                                       {72, 40},
                                       {128, 128},
                                       {128, 256},
                                       {192, 128},
                                       {256, 256},
                                       {264, 64},
                                       {512, 512}}) {
    HstuInputs in = Make({400, 70}, kDTypes[turn % 3], dim, value_dim);
    in.mask = {turn % 4 != 3, turn % 2 * 5, turn % 5 * 60};
    in.num_targets = {turn++ * 23, 1};
    ExpectWithinBound(in);
  }
}

// A GPU has fewer blocks than there are tiles here, so that each goes from one sequence to another.
TEST_P(HstuAttentionTest, TakesManySequencesOfVeryUnevenLengths) {
  for (const auto& [dim, dtype, window] :
       {std::tuple{64, DType::kF32, 0}, {128, DType::kBF16, 0}, {128, DType::kF16, 150}}) {
    Lengths lengths(250), targets(250);
    for (int i = 0; i < 250; ++i) {
      lengths[i] = i % 50 == 7 ? random_.Between(300, 900) : random_.Between(0, 14);
      targets[i] = random_.Between(0, lengths[i] / 2);
    }
    HstuInputs in = Make(lengths, dtype, dim, dim);
    in.mask.max_attn_len = window;
    in.num_targets = targets;
    ExpectWithinBound(in);
  }
}

TEST_P(HstuAttentionTest, TakesFewQueriesOnALongCache) {
  for (const int queries : {1, 4, 20, 260}) {
    HstuInputs in = Make({2100, 260, 897}, kDTypes[queries % 3], 128, 128);
    in.q = Normal({3 * queries, 2, 128}, in.k.dtype);
    in.max_seq_len = 2100;
    in.num_targets = {queries, 0, 3};
    for (const int window : {0, 300}) {
      in.mask.max_attn_len = window;
      ExpectWithinBound(in);
    }
  }
}

TEST_P(HstuAttentionTest, GroupedHeadsKeepTheirOwnBiasAndScale) {
  for (const auto& [group, queries] : {std::pair{3, 150}, {8, 2}}) {
    HstuInputs in = Make({1300, 150}, DType::kBF16);
    in.q = Normal({2 * queries, 2 * group, 64}, in.k.dtype);
    in.num_targets = {7, 140};
    in.bias = Normal({2, 2 * group, queries, 1300});
    in.attn_scale = Normal({2 * queries});
    ExpectWithinBound(in);
  }
}

TEST_P(HstuAttentionTest, NarrowResultsAreRoundedOnceOrRefused) {
  for (const int queries : {2, 140}) {
    HstuInputs in = Make({1900, 140});
    in.q = Normal({2 * queries, 2, 64});
    ExpectNarrowOutputsAreRoundedOnce(in);
    Rows(in.v, 0)[47] = 1e12F;
    ExpectF16Overflow(in);
  }
}

TEST_P(HstuAttentionTest, F32InputsKeepTheirRange) {
  for (const float size : {0x1p40F, 0x1p-40F}) {
    HstuInputs in = Make({300});
    for (float& value : in.q.values) value *= size;
    for (float& value : in.k.values) value /= size;
    for (float& value : in.v.values) value *= size;
    ExpectWithinBound(in);
  }
}

// Unlike softmax's, its weights have no bound, and may lie far outside F16's range.
TEST_P(HstuAttentionTest, WeightsKeepTheirRange) {
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    for (const float alpha : {1e-9F, 1e5F}) {
      HstuInputs in = Make({300}, dtype);
      in.mask.causal = false;
      in.alpha = alpha;
      ExpectWithinBound(in);
    }
  }
}

TEST_P(HstuAttentionTest, TakesNoTokensAtAll) {
  for (const Lengths& lengths : {Lengths{}, Lengths{0, 0}}) {
    EXPECT_EQ(Compute(Make(lengths)).shape, (Lengths{0, 2, 48}));
  }
}

TEST_P(HstuAttentionTest, AnInfinitelyNegativeBiasGivesNoWeight) {
  HstuInputs in = Make({40});
  for (const float bias : {-kInfinity, -3e38F}) {
    in.bias = HostTensor{DType::kF32, {}, {bias}};
    EXPECT_EQ(Compute(in).values, std::vector<float>(40 * 2 * 48));
  }
}

TEST_P(HstuAttentionTest, NanInATargetOrANeighbourStaysThere) {
  constexpr int64_t kTarget = 590, kLength = 600;
  for (const DType dtype : kDTypes) {
    HstuInputs in = Make({kLength, 50}, dtype);
    in.num_targets = {20, 0};
    in.mask.contextual_seq_len = 4;
    HostTensor expected = Compute(in);
    for (HostTensor* tensor : {&in.k, &in.v}) {
      std::ranges::fill(Rows(*tensor, 2 * kTarget), kNan);
      std::ranges::fill(Rows(*tensor, 2 * kLength, 2 * 50), kNan);
    }
    HostTensor result = Compute(in);
    EXPECT_FALSE(AllFinite(Rows(result, 2 * kTarget)));
    std::ranges::copy(Rows(expected, 2 * kTarget), Rows(result, 2 * kTarget).begin());
    EXPECT_EQ(Rows(result, 0, 2 * kLength), Rows(expected, 0, 2 * kLength)) << Describe(in);
  }
}

TEST_P(HstuAttentionTest, NanAndInfinityStayHiddenUnderEachPartOfTheMask) {
  int turn = 0;
  for (const int dim : {64, 128, 200}) {
    for (const HstuMask& mask :
         {HstuMask{}, {true, 6}, {true, 0, 70}, {true, 6, 70, 30}, {false, 0, 70}, {false}}) {
      HstuInputs in = Make({330, 40}, kDTypes[(turn + turn / 6) % 3], dim, dim);
      in.mask = mask;
      in.num_targets = {50, 0};
      // A token of the history in one head; a target and the next sequence's first in the other.
      ExpectPoisonToReachOnlyThoseWhoSeeIt(in, {2 * 133, 2 * 300 + 1, 2 * 330 + 1},
                                           kPoisons[turn++ % kPoisons.size()], precision(),
                                           [&](const auto& x) { return Compute(x); });
    }
  }
}

TEST_P(HstuAttentionTest, TheBiasOfAHiddenScoreMayBeNan) {
  HstuInputs in = Make({300, 200}, DType::kBF16);
  in.bias = Normal({2, 1, 300, 300});
  const HostTensor expected = Compute(in);
  for (int64_t row = 0; row < 600; ++row) {
    std::ranges::fill(Rows(*in.bias, row).subspan(row < 500 ? row % 300 + 1 : 0), kNan);
  }
  EXPECT_TRUE(SameBits(Compute(in), expected));
}

TEST_P(HstuAttentionTest, ASequenceHasTheSameBitsWhateverItsNeighbours) {
  for (const DType dtype : kDTypes) {
    for (const int length : {3, 430}) {
      HstuInputs batch = Make({533, length, 50}, dtype, 128, 128);
      batch.num_targets = {9, 2, 0};
      HstuInputs alone = batch;
      for (HostTensor* x : {&alone.q, &alone.k, &alone.v}) *x = Slice(*x, batch.seq_offsets, 1);
      alone.seq_offsets = {0, length};
      alone.num_targets = {2};
      for (HostTensor* x : {&batch.q, &batch.k, &batch.v}) SpoilNeighbours(*x, batch.seq_offsets);
      EXPECT_TRUE(SameBits(Slice(Compute(batch), batch.seq_offsets, 1), Compute(alone)))
          << Describe(batch);
    }
  }
}

TEST_P(HstuAttentionTest, RandomCombinationsAreWithinBound) {
  auto sometimes = [&](int64_t most) { return random_.Between(0, 1) * random_.Between(1, most); };
  for (int i = 0; i < 72; ++i) {
    const bool jagged = i % 2 == 0;
    const DType dtype = kDTypes[i % 3];
    const HstuMask mask{i % 8 < 4, sometimes(40), sometimes(200), sometimes(200)};
    auto length = [&] { return mask.contextual_seq_len + random_.Between(10, 600); };
    const int64_t batch = random_.Between(1, 3);
    Lengths lengths(batch, length());
    if (jagged) std::ranges::generate(lengths, length);
    const int64_t dim = random_.Between(16, 100);
    HstuInputs in = Make(lengths, dtype, dim, random_.Between(16, 100));
    in.mask = mask;
    for (int64_t b = 0; i % 5 != 0 && b < batch; ++b) {
      in.num_targets.push_back(sometimes(lengths[b] - mask.contextual_seq_len));
    }
    const int64_t cached = sometimes(std::ranges::min(lengths));
    if (cached > 0) in.q = Normal({batch * cached, 2, dim}, dtype);
    if (!jagged) {
      in.seq_offsets.clear();
      for (HostTensor* x : {&in.q, &in.k, &in.v})
        x->shape = {batch, x->shape[0] / batch, 2, x->shape[2]};
    }
    if (sometimes(1) > 0) in.alpha = 0.2F * random_.Normal();
    if (i % 7 == 0) in.attn_scale = Normal({}, dtype);
    if (i % 7 == 1) in.attn_scale = Normal({in.q.shape.begin(), in.q.shape.end() - 2}, dtype);
    if (sometimes(1) > 0) {
      Lengths shape = {batch, 2, cached > 0 ? cached : std::ranges::max(lengths),
                       std::ranges::max(lengths) + sometimes(9)};
      for (int64_t& size : shape) size = sometimes(1) > 0 ? size : 1;
      in.bias = Normal(shape, kDTypes[i / 3 % 3]);
    }
    ExpectWithinBound(in);
  }
}

TERND_ON_EVERY_TARGET(HstuAttentionTest);

}  // namespace
}  // namespace ternd::test
