#include "kernels/ops/linear.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/kernels/fixture.h"

namespace ternd::test {
namespace {

using reference::EditWeight;

// One count for each kind of kernel: those bound by memory, and those that work in tiles.
constexpr std::array kFewAndMany = {3, 70};

class LinearTest : public KernelTest {
 protected:
  LinearInputs Make(int64_t tokens, int64_t rows, int64_t columns, DType dtype = DType::kF32) {
    return {reference::NormalTensor(random_, {tokens, columns}).As(dtype),
            reference::RandomWeight(random_, rows, columns)};
  }

  reference::Error Measure(const LinearInputs& in) {
    return reference::MeasureError(Compute(in), reference::Linear(in.x, *in.weight));
  }

  static double Bound(const LinearInputs& in) {
    return reference::LinearBound(in.x.dtype).For(precision());
  }

  // The bound is on typical error, so a result needs some hundreds of values to be held to it.
  void ExpectWithinBound(const LinearInputs& in) {
    const reference::Error error = Measure(in);
    EXPECT_LE(error.whole, Bound(in)) << Describe(in) << ": " << error;
  }

  void ExpectEveryTokenWithinBound(const LinearInputs& in) {
    const reference::Error error = Measure(in);
    EXPECT_LE(error.worst_row, Bound(in)) << Describe(in) << ": " << error;
  }
};

void ScaleToken(HostTensor& x, int64_t token, float factor) {
  for (int64_t c = 0; c < x.shape[1]; ++c) x.values[token * x.shape[1] + c] *= factor;
}

TEST_P(LinearTest, TakesAnyTokenCount) {
  for (const int tokens : kTokenCounts) ExpectWithinBound(Make(tokens, 640, 384));
}

TEST_P(LinearTest, TakesAnyRowCount) {
  for (const int rows : {1, 7, 33, 130, 257}) ExpectWithinBound(Make(700, rows, 256));
  for (const int rows : {513, 1001, 1030}) ExpectWithinBound(Make(2, rows, 256));
}

TEST_P(LinearTest, TakesFewTokensWithFewRows) {
  constexpr int kTokens = 4;
  for (const int rows : {1, 7, 130}) {
    // Many calls on one weight make a result large enough to judge.
    const LinearInputs all = Make(rows < 100 ? 512 : 16, rows, 128);
    HostTensor result{DType::kF32, {all.x.shape[0], rows}};
    for (auto first = all.x.values.begin(); first != all.x.values.end(); first += kTokens * 128) {
      const HostTensor x{DType::kF32, {kTokens, 128}, {first, first + kTokens * 128}};
      const HostTensor part = Compute(LinearInputs{x, all.weight});
      result.values.insert(result.values.end(), part.values.begin(), part.values.end());
    }
    const auto error = reference::MeasureError(result, reference::Linear(all.x, *all.weight));
    EXPECT_LE(error.whole, Bound(all)) << Describe(all) << ", 4 tokens a call: " << error;
  }
}

TEST_P(LinearTest, TakesEveryRotationBlock) {
  for (const int columns : {128, 256, 384, 512, 768, 1024, 1152, 1536, 2048, 3072}) {
    for (const int tokens : kFewAndMany) ExpectWithinBound(Make(tokens, 384, columns));
  }
}

TEST_P(LinearTest, TakesEveryType) {
  for (const DType dtype : kDTypes) {
    for (const int tokens : kFewAndMany) {
      const LinearInputs in = Make(tokens, 391, 512, dtype);
      ExpectWithinBound(in);
      ExpectNarrowOutputsAreRoundedOnce(in);
    }
  }
}

TEST_P(LinearTest, KeepsLeadingAxes) {
  LinearInputs in = Make(30, 200, 128);
  in.x.shape = {2, 3, 5, 128};
  EXPECT_EQ(Compute(in).shape, (std::vector<int64_t>{2, 3, 5, 200}));
  ExpectWithinBound(in);
}

TEST_P(LinearTest, NoTokensGiveAnEmptyResult) {
  EXPECT_EQ(Compute(Make(0, 200, 128)).shape, (std::vector<int64_t>{0, 200}));
}

TEST_P(LinearTest, TokensKeepTheirRangeWhateverTheirNeighbours) {
  constexpr std::array kSizes = {1e12F, 1e-12F, 1.0F, 1e-25F, 1e25F};
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const int tokens : kFewAndMany) {
      LinearInputs in = Make(tokens, 2048, 256);
      for (int t = 0; t < tokens; ++t) ScaleToken(in.x, t, kSizes[t % kSizes.size()]);
      in.x = in.x.As(dtype);
      ExpectEveryTokenWithinBound(in);
    }
  }
}

TEST_P(LinearTest, SurvivesOutliersAndACommonOffset) {
  for (const int tokens : kFewAndMany) {
    LinearInputs in = Make(tokens, 1024, 1024);
    for (float& value : in.x.values) value += 5;
    ExpectWithinBound(in);
    for (int t = 0; t < tokens; ++t) in.x.values[t * 1024 + 77] = 3000 * random_.Normal();
    ExpectWithinBound(in);
  }
}

TEST_P(LinearTest, F16OverflowIsAnErrorAndTheNextCallIsRight) {
  for (const int tokens : kFewAndMany) {
    const LinearInputs fits = Make(tokens, 384, 256);
    LinearInputs overflows = fits;
    ScaleToken(overflows.x, tokens - 1, 1e6F);
    ExpectF16Overflow(overflows);
    ExpectWithinBound(fits);
    ExpectNarrowOutputsAreRoundedOnce(fits);
  }
}

TEST_P(LinearTest, CodeThreeMeansZero) {
  for (const int tokens : kFewAndMany) {
    const LinearInputs in = Make(tokens, 384, 256);
    const auto with_threes = EditWeight(*in.weight, [](int64_t, int64_t, TernaryBlock& block) {
      for (uint8_t& four : block.codes) four |= (four & 0x55) << 1;
    });
    EXPECT_TRUE(SameBits(Compute(LinearInputs{in.x, with_threes}), Compute(in))) << Describe(in);
  }
}

TEST_P(LinearTest, ZeroTokensGroupsAndRowsGiveExactZeros) {
  constexpr int64_t kRows = 2048;
  for (const int tokens : kFewAndMany) {
    LinearInputs in = Make(tokens, kRows, 384);
    ScaleToken(in.x, 1, 0);
    in.weight = EditWeight(*in.weight, [](int64_t row, int64_t group, TernaryBlock& block) {
      if (row == 5 || (row + group) % 7 == 0) block.scale_f16 = 0;
      if (row == 6 || (row + group) % 7 == 3) std::ranges::fill(block.codes, 0x55);
    });
    ExpectEveryTokenWithinBound(in);
    const HostTensor result = Compute(in);
    for (size_t first = 0; first < result.values.size(); first += kRows) {
      EXPECT_EQ(result.values[first + 5], 0) << Describe(in);
      EXPECT_EQ(result.values[first + 6], 0) << Describe(in);
    }
  }
}

TEST_P(LinearTest, TakesAnyFiniteScale) {
  struct Scales {
    std::string_view name;
    int64_t low_bits, high_bits;
  };
  for (const Scales& scales : {Scales{"subnormal", 0x0001, 0x03ff}, Scales{"smallest", 1, 1},
                               Scales{"negative", 0xb800, 0xbc00}, Scales{"65504", 0x7bff, 0x7bff},
                               Scales{"-65504", 0xfbff, 0xfbff}}) {
    SCOPED_TRACE(scales.name);
    for (const int tokens : kFewAndMany) {
      LinearInputs in = Make(tokens, 512, 512);
      in.weight = EditWeight(*in.weight, [&](int64_t, int64_t, TernaryBlock& block) {
        block.scale_f16 = static_cast<uint16_t>(random_.Between(scales.low_bits, scales.high_bits));
      });
      ExpectWithinBound(in);
    }
  }
}

TEST_P(LinearTest, NanStaysInItsToken) {
  constexpr int64_t kRows = 200;
  for (const int tokens : kFewAndMany) {
    LinearInputs in = Make(tokens, kRows, 256);
    HostTensor expected = Compute(in);
    in.x.values[256 + 9] = std::numeric_limits<float>::quiet_NaN();
    const HostTensor result = Compute(in);
    ASSERT_EQ(result.values.size(), tokens * kRows);
    const auto spoiled = absl::MakeConstSpan(result.values).subspan(kRows, kRows);
    EXPECT_TRUE(std::ranges::all_of(spoiled, [](float value) { return std::isnan(value); }))
        << Describe(in) << ": the NaN was lost";
    std::ranges::copy(spoiled, expected.values.begin() + kRows);
    EXPECT_TRUE(SameBits(result, expected)) << Describe(in);
  }
}

TEST_P(LinearTest, RandomShapesAreWithinBound) {
  for (int i = 0; i < 24; ++i) {
    const int64_t tokens = random_.Between(1, i % 2 == 0 ? 20 : 400);
    const int64_t rows = CeilDiv(1000, tokens) + random_.Between(0, 600);
    ExpectWithinBound(Make(tokens, rows, 128 * random_.Between(1, 12), kDTypes[i % 3]));
  }
}

TERND_ON_EVERY_TARGET(LinearTest);

using LinearLargeTest = LinearTest;

TEST_P(LinearLargeTest, TakesTheRealModelsShapes) {
  for (const int tokens : {1, 40}) {
    ExpectWithinBound(Make(tokens, 27648, 3072));
    ExpectWithinBound(Make(tokens, 3072, 12288));
  }
}

// With enough rows to fill a GPU, tiles are as wide as the tokens, and each width has its own code.
TEST_P(LinearLargeTest, TakesEveryTileWidth) {
  const auto weight = reference::RandomWeight(random_, 16896, 256);
  for (int tokens = 29; tokens <= 256; tokens += 16) {
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      ExpectEveryTokenWithinBound(
          {reference::NormalTensor(random_, {tokens, 256}).As(dtype), weight});
    }
  }
}

TEST_P(LinearLargeTest, TakesMoreTokensThanACacheHolds) {
  const LinearInputs in = Make(9001, 1100, 2048);
  const reference::Error error = Measure(in);
  EXPECT_LE(error.whole, Bound(in)) << Describe(in) << ": " << error;
  // A token's 8-bit step follows its largest value, so among thousands some are well above typical.
  const bool fast = precision() == Precision::kFast;
  EXPECT_LE(error.worst_row, fast ? reference::kWorstTokenBound.fast : Bound(in))
      << Describe(in) << ": " << error;
}

TEST_P(LinearLargeTest, TakesTheMostInputsThatTheDeviceClaims) {
  const LinearOp longer{.x = Make(200, 1, 128).x.Unplaced(), .weight = {1, kMostFastColumns + 128}};
  EXPECT_EQ(longer.ChoosePrecision(device(), precision()), Precision::kAccurate);
  const int64_t columns =
      precision() == Precision::kFast ? kMostFastColumns : device().info().max_weight_columns;
  for (const int tokens : kFewAndMany) ExpectWithinBound(Make(tokens, 384, columns));
  for (int64_t columns = 16384; columns < device().info().max_weight_columns; columns *= 2) {
    ExpectWithinBound(Make(70, 384, columns));
  }
}

TERND_ON_EVERY_TARGET(LinearLargeTest);

}  // namespace
}  // namespace ternd::test
