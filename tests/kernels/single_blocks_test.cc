#include "server/models/single_blocks.h"

#include <algorithm>
#include <map>

#include "absl/hash/hash.h"
#include "tests/kernels/fixture.h"

namespace ternd::test {
namespace {

using reference::Family;
using reference::StackShape;

constexpr StackShape kSmall{.tokens = 70, .num_heads = 3, .head_dim = 128, .mlp_width = 640};

size_t Fingerprint(const StackInputs& in) {
  size_t hash = absl::HashOf(in.h.values, in.shift.values, in.scale.values, in.gate.values,
                             in.cos.values, in.sin.values, in.num_heads, in.eps);
  for (const reference::Block& block : in.blocks) {
    hash = absl::HashOf(hash, block.proj->bytes(), block.out->bytes(), block.norm_q.values,
                        block.norm_k.values);
  }
  return hash;
}

class SingleBlocksTest : public KernelTest {
 protected:
  StackInputs Make(const StackShape& shape, Family family = Family::kPlain) {
    return reference::RandomStack(random_, shape, family);
  }

  // The reference takes most of the time, so targets that meet the same inputs share it.
  reference::Error Measure(const StackInputs& in) {
    static std::map<size_t, std::vector<double>> known;
    const auto [entry, is_new] = known.try_emplace(Fingerprint(in));
    if (is_new) entry->second = reference::SingleBlocks(in);
    return reference::MeasureUpdateError(Compute(in), entry->second, in.h);
  }

  void ExpectOneBlockWithinBounds(const StackInputs& in) {
    const reference::Error error = Measure(in);
    EXPECT_TRUE(error.whole <= reference::kOneBlockBound.For(precision()) &&
                error.worst_row <= reference::kWorstTokenBound.For(precision()))
        << Describe(in) << ": " << error;
  }

  void ExpectStackWithinBound(const StackInputs& in) {
    const reference::Error error = Measure(in);
    EXPECT_LE(error.whole, reference::kTwentyBlocksBound.For(precision()))
        << Describe(in) << ": " << error;
  }
};

TEST_P(SingleBlocksTest, TakesAnyTokenCount) {
  for (const int tokens : kTokenCounts) ExpectOneBlockWithinBounds(Make({tokens, 3, 128, 640}));
}

TEST_P(SingleBlocksTest, TakesAnyEvenHeadSize) {
  for (const int head_dim : {2, 6, 32, 64, 96, 128, 192, 256}) {
    for (const int tokens : {5, 70}) {
      // Normalising a head of two values magnifies the error of 8-bit weights, and a few keys do
      // not average it out. No device chooses such weights for so few tokens.
      if (head_dim == 2 && device().WeightPrecision(precision(), tokens) != precision()) continue;
      ExpectOneBlockWithinBounds(Make({tokens, 768 / head_dim, head_dim, 1280}));
    }
  }
}

TEST_P(SingleBlocksTest, TakesEveryRotationBlock) {
  // The blocks of the two projections are 128 and 512, 256 and 1024, 512 and 128, 1024 and 256.
  for (const auto& [heads, mlp_width] : {std::pair{5, 896}, {6, 1280}, {4, 1152}, {8, 1280}}) {
    ExpectOneBlockWithinBounds(Make({33, heads, 128, mlp_width}));
  }
}

TEST_P(SingleBlocksTest, TakesEveryType) {
  for (const DType dtype : kDTypes) {
    StackInputs in = Make(kSmall);
    for (HostTensor* tensor : {&in.h, &in.shift, &in.scale, &in.gate, &in.cos, &in.sin,
                               &in.blocks[0].norm_q, &in.blocks[0].norm_k}) {
      *tensor = tensor->As(dtype);
    }
    ExpectOneBlockWithinBounds(in);
    ExpectNarrowOutputsAreRoundedOnce(in);
  }
}

TEST_P(SingleBlocksTest, EachBlockUsesItsOwnWeightsAndNorms) {
  StackInputs in = Make({70, 4, 128, 1536, 3});
  for (reference::Block& block : in.blocks) {
    block.norm_q = reference::NormalTensor(random_, {128}, 1, 0.5F);
    block.norm_k = reference::NormalTensor(random_, {128}, 1, 0.5F);
  }
  ExpectStackWithinBound(in);
}

TEST_P(SingleBlocksTest, BothNormsUseEps) {
  StackInputs in = Make(kSmall);
  in.eps = 0.7F;
  ExpectOneBlockWithinBounds(in);
}

TEST_P(SingleBlocksTest, NoTokensOrNoBlocksReturnTheInput) {
  for (const StackShape& shape : {StackShape{0, 1, 128, 128, 1}, StackShape{9, 1, 128, 128, 0}}) {
    const StackInputs in = Make(shape);
    EXPECT_TRUE(SameBits(Compute(in), in.h)) << Describe(in);
    ExpectNarrowOutputsAreRoundedOnce(in);
  }
}

TEST_P(SingleBlocksTest, TakesZeroTokensGroupsAndHeads) {
  StackInputs in = Make(kSmall);
  // With no shift, a token of zeros is still all zeros when it is projected.
  std::ranges::fill(in.shift.values, 0);
  std::fill_n(in.h.values.begin(), kSmall.width(), 0);
  auto clear = [](int64_t row, int64_t group, TernaryBlock& block) {
    if (row < 128 || (row + group) % 5 == 0) block.scale_f16 = 0;
  };
  in.blocks[0].proj = reference::EditWeight(*in.blocks[0].proj, clear);
  in.blocks[0].out = reference::EditWeight(*in.blocks[0].out, clear);
  ExpectOneBlockWithinBounds(in);
}

TEST_P(SingleBlocksTest, TheStreamKeepsItsRange) {
  for (const float size : {1e12F, 1e-12F}) {
    SCOPED_TRACE(size);
    StackInputs in = Make(kSmall);
    for (float& value : in.h.values) value *= size;
    for (float& value : in.gate.values) value *= size;
    in.eps = std::min(in.eps, in.eps * size * size);
    ExpectOneBlockWithinBounds(in);
  }
}

TEST_P(SingleBlocksTest, AHighMeanDoesNotCancelTheVariance) {
  StackInputs in = Make(kSmall);
  for (float& value : in.h.values) value += 1000;
  ExpectOneBlockWithinBounds(in);
}

TEST_P(SingleBlocksTest, F16OverflowIsAnErrorAndTheNextCallIsRight) {
  const StackInputs fits = Make(kSmall);
  StackInputs overflows = fits;
  overflows.h.values.back() = 70000;
  ExpectF16Overflow(overflows);
  ExpectOneBlockWithinBounds(fits);
  ExpectNarrowOutputsAreRoundedOnce(fits);
}

TEST_P(SingleBlocksTest, RandomShapesAreWithinBounds) {
  for (int i = 0; i < 10; ++i) {
    const int64_t width = 128 * random_.Between(4, 7);
    int64_t head_dim = 2 * random_.Between(8, 128);
    while (width % head_dim != 0) head_dim -= 2;
    ExpectOneBlockWithinBounds(
        Make({random_.Between(1, 300), width / head_dim, head_dim, 128 * random_.Between(4, 13)}));
  }
}

TERND_ON_EVERY_TARGET(SingleBlocksTest);

using SingleBlocksLargeTest = SingleBlocksTest;

TEST_P(SingleBlocksLargeTest, ARealBlockIsWithinBoundsOnEveryFamily) {
  for (const Family family : reference::kFamilies) {
    SCOPED_TRACE(Name(family));
    ExpectOneBlockWithinBounds(Make({.tokens = 129}, family));
  }
}

TEST_P(SingleBlocksLargeTest, TwentyBlocksAreWithinBoundOnEveryFamily) {
  for (const Family family : reference::kFamilies) {
    SCOPED_TRACE(Name(family));
    ExpectStackWithinBound(Make({BlockStream::kFewestFastTokens, 8, 128, 3072, 20}, family));
  }
}

TEST_P(SingleBlocksLargeTest, ALongSequenceIsWithinBounds) {
  ExpectOneBlockWithinBounds(Make({2049, 8, 128, 3072}, Family::kUneven));
}

TERND_ON_EVERY_TARGET(SingleBlocksLargeTest);

}  // namespace
}  // namespace ternd::test
