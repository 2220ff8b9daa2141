#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/kernels/fixture.h"

namespace ternd::test {
namespace {

constexpr std::array kLayouts = {AttentionLayout::kBhsd, AttentionLayout::kBshd};

struct Sizes {
  int64_t batch = 1, heads = 2, queries = 70, keys = 150, dim = 128;
};

class AttentionTest : public KernelTest {
 protected:
  AttentionInputs Make(const Sizes& sizes, DType dtype = DType::kF32,
                       AttentionLayout layout = AttentionLayout::kBhsd) {
    auto tensor = [&](int64_t tokens) {
      std::vector<int64_t> shape = {sizes.batch, sizes.heads, tokens, sizes.dim};
      if (layout == AttentionLayout::kBshd) std::swap(shape[1], shape[2]);
      return reference::NormalTensor(random_, shape).As(dtype);
    };
    return {tensor(sizes.queries), tensor(sizes.keys), tensor(sizes.keys), layout};
  }

  static double Bound(const AttentionInputs& in) {
    return reference::AttentionBound(in.q.dtype).For(precision());
  }

  void ExpectWithinBound(const AttentionInputs& in) {
    const auto error = reference::MeasureError(Compute(in), reference::Attention(in));
    EXPECT_LE(error.whole, Bound(in)) << Describe(in) << ": " << error;
  }

  bool Supports(int64_t dim) { return dim <= device().info().max_head_dim; }
};

// One head of one batch entry of a bhsd tensor.
absl::Span<float> Head(HostTensor& tensor, int64_t index) {
  const int64_t size = tensor.shape[2] * tensor.shape[3];
  return absl::MakeSpan(tensor.values).subspan(index * size, size);
}

void Scale(absl::Span<float> values, float factor) {
  for (float& value : values) value *= factor;
}

TEST_P(AttentionTest, TakesAnyTokenCount) {
  for (const int dim : {64, 128}) {
    for (const int tokens : kTokenCounts) {
      const int64_t heads = tokens < 100 ? 5 : 1;
      ExpectWithinBound(Make({.heads = heads, .queries = tokens, .keys = tokens, .dim = dim}));
    }
  }
}

TEST_P(AttentionTest, TakesUnequalLengths) {
  for (const auto& [queries, keys] :
       {std::pair{1, 913}, {913, 1}, {300, 17}, {17, 513}, {128, 256}}) {
    for (const AttentionLayout layout : kLayouts) {
      ExpectWithinBound(Make({2, 3, queries, keys, 128}, DType::kF16, layout));
    }
  }
}

TEST_P(AttentionTest, TakesAnyHeadSize) {
  for (const int dim : {1,  2,   3,   7,   8,   16,  31,  32,  40,  63,  64,  65, 80,
                        96, 127, 128, 129, 160, 192, 255, 256, 257, 384, 511, 512}) {
    if (!Supports(dim)) continue;
    // Narrow heads give few distinct values, so it takes more of them to judge the error.
    const int64_t heads = std::max(2, 96 / dim);
    ExpectWithinBound(Make({.heads = heads, .dim = dim}, kDTypes[dim % 3], kLayouts[dim / 8 % 2]));
  }
}

TEST_P(AttentionTest, TakesEveryTypeAndLayout) {
  for (const DType dtype : kDTypes) {
    for (const AttentionLayout layout : kLayouts) {
      for (const int dim : {37, 64, 128}) {
        const AttentionInputs in = Make({.batch = 2, .heads = 3, .dim = dim}, dtype, layout);
        ExpectWithinBound(in);
        ExpectNarrowOutputsAreRoundedOnce(in);
      }
    }
  }
}

TEST_P(AttentionTest, TakesAnyScale) {
  for (const float scale : {0.15F, 0.01F, 0.0F, -0.125F}) {
    AttentionInputs in = Make({.heads = 8});
    in.scale = scale;
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionTest, AKeyFarAboveTheRestTakesAllTheWeight) {
  // Scores in the hundreds overflow an exponential that is not shifted by the running maximum.
  AttentionInputs in = Make({.heads = 1, .queries = 700, .keys = 700, .dim = 128}, DType::kF16);
  in.q = in.k;
  in.scale = 4;
  ExpectWithinBound(in);
}

TEST_P(AttentionTest, AstronomicalScoresStillPickTheBestKey) {
  AttentionInputs in = Make({.heads = 1, .queries = 300, .keys = 300, .dim = 128});
  Scale(absl::MakeSpan(in.k.values), 1e9F);
  in.q = in.k;
  ExpectWithinBound(in);
}

TEST_P(AttentionTest, PaddingNeverOutscoresVeryNegativeKeys) {
  AttentionInputs in = Make({.keys = 67});
  std::ranges::fill(in.q.values, 4);
  std::ranges::fill(in.k.values, -4);
  ExpectWithinBound(in);
}

TEST_P(AttentionTest, NoKeysGiveZerosAndNoQueriesGiveNothing) {
  const AttentionInputs no_keys = Make({.keys = 0});
  EXPECT_EQ(Compute(no_keys).values, std::vector<float>(no_keys.q.values.size()));
  for (const Sizes& sizes : {Sizes{.queries = 0}, Sizes{.batch = 0}}) {
    const AttentionInputs in = Make(sizes);
    EXPECT_EQ(Compute(in).shape, in.q.shape);
  }
}

TEST_P(AttentionTest, TakesAllZeroInputs) {
  for (const auto tensor : {&AttentionInputs::q, &AttentionInputs::k, &AttentionInputs::v}) {
    AttentionInputs in = Make({.heads = 8});
    std::ranges::fill((in.*tensor).values, 0);
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionTest, F32InputsKeepTheirRange) {
  for (const float size : {1e12F, 1e-12F}) {
    SCOPED_TRACE(size);
    AttentionInputs in = Make({});
    Scale(absl::MakeSpan(in.q.values), size);
    Scale(absl::MakeSpan(in.k.values), 1 / size);
    Scale(absl::MakeSpan(in.v.values), size);
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionTest, HeadsKeepTheirRangeWhateverTheirNeighbours) {
  AttentionInputs in = Make({.batch = 2, .heads = 2});
  for (const auto& [head, size] : {std::pair{1, 1e12F}, {2, 1e-12F}}) {
    Scale(Head(in.q, head), size);
    Scale(Head(in.k, head), 1 / size);
    Scale(Head(in.v, head), size);
  }
  HostTensor result = Compute(in);
  result.shape = {4, std::ssize(Head(in.q, 0))};
  const auto error = reference::MeasureError(result, reference::Attention(in));
  EXPECT_LE(error.worst_row, Bound(in)) << Describe(in) << ", a row for each head: " << error;
}

TEST_P(AttentionTest, AHugeQueryLeavesTheOthersAlone) {
  AttentionInputs in = Make({});
  std::copy_n(in.k.values.begin(), 128, in.q.values.begin());
  Scale(Head(in.q, 0).first(128), 1e12F);
  ExpectWithinBound(in);
}

// In one head of 64 channels, makes channel 0 of each key add `lift(key)` to all of its scores.
void LiftScores(AttentionInputs& in, absl::FunctionRef<float(int64_t)> lift) {
  for (int64_t query = 0; query < in.q.shape[2]; ++query) in.q.values[query * 64] = 8;
  for (int64_t key = 0; key < in.k.shape[2]; ++key) in.k.values[key * 64] = lift(key);
}

TEST_P(AttentionTest, ScoresMayKeepRising) {
  for (const DType dtype : kDTypes) {
    for (const int keys_to_a_step : {3, 20, 100}) {
      AttentionInputs in = Make({.heads = 1, .keys = 700, .dim = 64}, dtype);
      LiftScores(in, [&](int64_t key) {
        return static_cast<float>(key - key % keys_to_a_step) / static_cast<float>(keys_to_a_step);
      });
      ExpectWithinBound(in);
    }
  }
}

TEST_P(AttentionTest, AHugeValueMakesUpForATinyWeight) {
  using Lifts = std::array<float, 4>;
  for (const Lifts& lifts : {Lifts{0, 20, -20, 0}, {-20, 0, 0, 20}, {20, 0, -20, 20}}) {
    AttentionInputs in = Make({.heads = 1, .keys = 800, .dim = 64});
    LiftScores(in, [&](int64_t key) { return lifts[key / 200]; });
    for (int64_t run = 0; run < 4; ++run) {
      Scale(Head(in.v, 0).subspan(run * 200 * 64, 200 * 64), std::exp(-lifts[run]));
    }
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionTest, ARunOfTinyValuesCountsForNothing) {
  for (const float size : {1e-34F, 1e-36F, 0.0F}) {
    AttentionInputs in = Make({.heads = 1, .queries = 300, .keys = 384});
    Scale(Head(in.v, 0).subspan(128 * 128, 128 * 128), size);
    ExpectWithinBound({in.q.As(DType::kBF16), in.k.As(DType::kBF16), in.v.As(DType::kBF16)});
  }
}

TEST_P(AttentionTest, TheLargestF16ValuesDoNotOverflow) {
  if (precision() == Precision::kFast) GTEST_SKIP() << "its error is larger than F16's last step";
  AttentionInputs in = Make({.queries = 300, .keys = 600}, DType::kF16);
  in.scale = 1;
  std::ranges::fill(in.v.values, 65504);
  const auto error = reference::MeasureError(Compute(in, DType::kF16), reference::Attention(in));
  EXPECT_LE(error.whole, Bound(in)) << error;
}

TEST_P(AttentionTest, F16OverflowIsAnErrorAndTheNextCallIsRight) {
  const AttentionInputs fits = Make({});
  AttentionInputs overflows = fits;
  Scale(Head(overflows.v, 1), 1e7F);
  ExpectF16Overflow(overflows);
  ExpectWithinBound(fits);
  ExpectNarrowOutputsAreRoundedOnce(fits);
}

TEST_P(AttentionTest, NanStaysInItsHead) {
  // Head 2 starts the second batch entry, right where a tile that overruns head 1 would read.
  constexpr int kSpoiled = 2;
  for (const DType dtype : kDTypes) {
    for (const int dim : {40, 128}) {
      AttentionInputs in = Make({.batch = 2, .heads = 2, .dim = dim}, dtype);
      HostTensor expected = Compute(in);
      for (HostTensor* tensor : {&in.q, &in.k, &in.v}) {
        Head(*tensor, kSpoiled)[3] = std::numeric_limits<float>::quiet_NaN();
      }
      HostTensor result = Compute(in);
      ASSERT_EQ(result.shape, in.q.shape);
      EXPECT_TRUE(std::isnan(Head(result, kSpoiled)[3])) << Describe(in) << ": the NaN was lost";
      std::ranges::copy(Head(result, kSpoiled), Head(expected, kSpoiled).begin());
      EXPECT_TRUE(SameBits(result, expected)) << Describe(in);
    }
  }
}

TEST_P(AttentionTest, RandomShapesAreWithinBound) {
  const int64_t max_dim = std::min<int64_t>(device().info().max_head_dim, 200);
  for (int i = 0; i < 24; ++i) {
    const Sizes sizes{random_.Between(1, 3), random_.Between(2, 5), random_.Between(4, 300),
                      random_.Between(1, 400), random_.Between(24, max_dim)};
    ExpectWithinBound(Make(sizes, kDTypes[i % 3], kLayouts[i % 2]));
  }
}

TERND_ON_EVERY_TARGET(AttentionTest);

using AttentionLargeTest = AttentionTest;

TEST_P(AttentionLargeTest, TakesTheRealModelsShapes) {
  ExpectWithinBound(Make({1, 24, 1536, 1536, 128}, DType::kBF16, AttentionLayout::kBshd));
  ExpectWithinBound(Make({8, 12, 197, 197, 64}, DType::kF16));
}

TEST_P(AttentionLargeTest, ErrorDoesNotGrowWithTheKeys) {
  ExpectWithinBound(Make({1, 2, 200, 16896, 128}, DType::kF16));
  ExpectWithinBound(Make({1, 2, 200, 8529, 64}));
}

TERND_ON_EVERY_TARGET(AttentionLargeTest);

}  // namespace
}  // namespace ternd::test
