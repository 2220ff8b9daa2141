#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/ops/visibility.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/jagged.h"

namespace ternd::test {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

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
  void SetUp() override {
    KernelTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (!device().info().hstu_attention) GTEST_SKIP() << "this device has no kernel for it";
  }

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
    const auto error = reference::MeasureError(Compute(in), reference::HstuAttention(in));
    EXPECT_LE(error.whole, reference::AttentionBound(in.q.dtype).For(precision()))
        << Describe(in) << ": " << error;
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

TEST_P(HstuAttentionTest, TakesNoTokensAtAll) {
  for (const Lengths& lengths : {Lengths{}, Lengths{0, 0}}) {
    EXPECT_EQ(Compute(Make(lengths)).shape, (Lengths{0, 2, 48}));
  }
}

TEST_P(HstuAttentionTest, AnInfinitelyNegativeBiasGivesNoWeight) {
  HstuInputs in = Make({40});
  for (const float bias : {-std::numeric_limits<float>::infinity(), -3e38F}) {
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
    EXPECT_TRUE(std::isnan(Rows(result, 2 * kTarget)[0]));
    std::ranges::copy(Rows(expected, 2 * kTarget), Rows(result, 2 * kTarget).begin());
    EXPECT_EQ(Rows(result, 0, 2 * kLength), Rows(expected, 0, 2 * kLength)) << Describe(in);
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
    if (const int64_t cached = sometimes(std::ranges::min(lengths)); cached > 0) {
      in.q = Normal({batch * cached, 2, dim}, dtype);
    }
    if (!jagged) {
      in.seq_offsets.clear();
      for (HostTensor* x : {&in.q, &in.k, &in.v})
        x->shape = {batch, x->shape[0] / batch, 2, x->shape[2]};
    }
    if (sometimes(1) > 0) in.alpha = 0.2F * random_.Normal();
    if (i % 7 == 0) in.attn_scale = Normal({}, dtype);
    if (i % 7 == 1) in.attn_scale = Normal({in.q.shape.begin(), in.q.shape.end() - 2}, dtype);
    if (sometimes(1) > 0) {
      Lengths shape = {batch, 2, std::ranges::max(lengths),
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
