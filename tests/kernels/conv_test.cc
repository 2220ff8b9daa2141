#include "kernels/ops/conv.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/rejects.h"
#include "tests/reference/images.h"

namespace ternd::test {
namespace {

using reference::Filter;
using reference::Picture;
using Sizes = std::vector<int64_t>;

struct ConvInputs {
  HostTensor x;
  Filter filter;

  Picture Expected() const { return reference::Conv(Picture::Of(x), filter); }

  ConvOp Unplaced() const {
    ConvOp op{x.Unplaced(),   filter.weight.Unplaced(), std::nullopt, filter.stride,
              filter.padding, filter.dilation,          filter.groups};
    if (filter.bias) op.bias = filter.bias->Unplaced();
    return op;
  }

  friend std::ostream& operator<<(std::ostream& out, const ConvInputs& in) {
    const ConvOp op = in.Unplaced();
    return out << absl::StrFormat(
               "x %s %v, weight %s %v, stride %s, padding %s, dilation %s, groups %d",
               Name(op.x.dtype), op.x.shape, Name(op.weight.dtype), op.weight.shape,
               absl::StrJoin(op.stride, " "), absl::StrJoin(op.padding, " "),
               absl::StrJoin(op.dilation, " "), op.groups);
  }
};

class ConvTest : public KernelTest {
 protected:
  ConvInputs Draw(const Sizes& x, const Sizes& weight, DType dtype = DType::kF32) {
    ConvInputs in{reference::NormalTensor(random_, x).As(dtype),
                  reference::RandomFilter(random_, weight)};
    in.filter.weight = in.filter.weight.As(dtype);
    in.filter.groups = x.back() / weight.back();
    return in;
  }

  absl::StatusOr<HostTensor> Run(const ConvInputs& in, DType out_dtype = DType::kF32) {
    ConvOp op = in.Unplaced();
    op.out_dtype = out_dtype;
    ABSL_RETURN_IF_ERROR(runner().Begin());
    ABSL_RETURN_IF_ERROR(runner().Place(in.x, op.x));
    ABSL_RETURN_IF_ERROR(runner().Place(in.filter.weight, op.weight));
    if (in.filter.bias) {
      ABSL_RETURN_IF_ERROR(runner().Place(*in.filter.bias, *op.bias));
    }
    return runner().Finish(op);
  }

  void ExpectAccurate(const ConvInputs& in) {
    const absl::StatusOr<HostTensor> out = Run(in);
    ASSERT_TRUE(out.ok()) << in << ": " << out.status();
    const Picture expected = in.Expected();
    EXPECT_EQ(out->shape, expected.shape) << in;
    const reference::Error error = reference::MeasureError(*out, expected.values);
    EXPECT_LE(error.whole, reference::LinearBound(in.x.dtype).accurate) << in << ": " << error;
  }

  // One for each algorithm of each backend.
  std::vector<ConvInputs> OfEachKind(DType dtype = DType::kF32) {
    return {Draw({1, 32, 24, 64}, {72, 3, 3, 64}, dtype), Draw({2, 300, 40}, {33, 5, 40}, dtype),
            Draw({1, 9, 11, 48}, {32, 3, 3, 24}, dtype),
            Draw({1, 30, 8, 96}, {240, 3, 3, 32}, dtype),
            Draw({2, 7, 9, 168}, {168, 3, 3, 1}, dtype)};
  }
};

TEST_P(ConvTest, GivesTheExampleWorkedByHand) {
  const ConvInputs in{{DType::kF32, {1, 5, 1}, {1, 2, 3, 4, 5}},
                      {{DType::kF32, {1, 2, 1}, {1, 10}}, std::nullopt, {2}, {1}, {2}}};
  EXPECT_EQ(in.Expected().values, (std::vector<double>{20, 42, 4}));
  EXPECT_EQ(Run(in).value().values, (std::vector<float>{20, 42, 4}));
}

TEST_P(ConvTest, PointwiseMeetsTheBound) {
  for (const DType dtype : kDTypes) {
    ExpectAccurate(Draw({1, 16, 16, 64}, {64, 1, 1, 64}, dtype));
    ExpectAccurate(Draw({3, 17, 13, 200}, {131, 1, 1, 200}, dtype));
  }
}

TEST_P(ConvTest, ThreeByThreeMeetsTheBoundOnAndPastTheEdgesOfTiles) {
  for (const DType dtype : kDTypes) {
    ExpectAccurate(Draw({1, 32, 8, 64}, {64, 3, 3, 64}, dtype));
    ExpectAccurate(Draw({2, 61, 23, 96}, {130, 3, 3, 96}, dtype));
    ExpectAccurate(Draw({1, 30, 16, 512}, {40, 3, 3, 512}, dtype));
    ExpectAccurate(Draw({1, 3, 31, 15, 32}, {24, 3, 3, 3, 32}, dtype));
  }
}

TEST_P(ConvTest, LargeImagesMeetTheBound) {
  ExpectAccurate(Draw({2, 250, 70, 16}, {136, 3, 3, 16}, DType::kBF16));
  ExpectAccurate(Draw({8, 64, 64, 96}, {24, 3, 3, 32}, DType::kF16));
  ExpectAccurate(Draw({2, 20000, 16}, {130, 2, 16}, DType::kF16));
}

// On a GPU, each size is one wave of tiles of another height.
TEST_P(ConvTest, EveryHeightOfTileMeetsTheBound) {
  for (int64_t height = 15; height < 32; height += 4) {
    ExpectAccurate(Draw({1, height, 899, 16}, {6, 3, 3, 16}, DType::kF16));
    ExpectAccurate(Draw({1, height * 999, 40}, {6, 2, 40}, DType::kBF16));
  }
}

TEST_P(ConvTest, RandomShapesMeetTheBound) {
  auto pick = [&](const auto& options) {
    return options[random_.Between(0, std::ssize(options) - 1)];
  };
  for (int trial = 0; trial < 120; ++trial) {
    const int64_t axes = random_.Between(1, 3);
    const int64_t groups = pick(Sizes{1, 1, 1, 2, 3, 20});
    const Sizes widths = groups > 3 ? Sizes{1, 1, 2, 9} : Sizes{1, 3, 8, 16, 32, 37, 64, 80};
    Sizes x{random_.Between(1, 3)}, weight{groups * pick(widths)}, stride, padding, dilation;
    for (int axis = 0; axis < axes; ++axis) {
      weight.push_back(random_.Between(1, 6 - axes));
      stride.push_back(pick(Sizes{1, 1, 1, 2, 3}));
      dilation.push_back(pick(Sizes{1, 1, 1, 2, 3}));
      padding.push_back(random_.Between(0, 3));
      const int64_t least = dilation.back() * (weight.back() - 1) + 1 - 2 * padding.back();
      x.push_back(std::max<int64_t>(least, 1) + random_.Between(0, Sizes{300, 24, 5}[axes - 1]));
    }
    weight.push_back(pick(widths));
    x.push_back(groups * weight.back());
    ConvInputs in = Draw(x, weight, pick(kDTypes));
    in.filter = {in.filter.weight.As(pick(kDTypes)),
                 in.filter.bias->As(pick(kDTypes)),
                 stride,
                 padding,
                 dilation,
                 groups};
    if (trial % 3 == 0) in.filter.bias.reset();
    ExpectAccurate(in);
  }
}

// On and just past the limits of the GPU's copy engine, which differ with the number of axes.
TEST_P(ConvTest, WideSpacingsMeetTheBound) {
  for (const auto& [axes, limit] : {std::pair{1, 32768}, {2, 128}, {3, 16}}) {
    for (const int64_t spacing : {limit - 1, limit, limit + 1}) {
      Sizes x(axes + 2, 3), weight(axes + 2, 3);
      x.back() = weight.back() = weight.front() = 16;
      ConvInputs in = Draw(x, weight, DType::kF16);
      in.filter.padding.back() = spacing;
      ExpectAccurate(in);
      in.filter.dilation.back() = spacing;
      ExpectAccurate(in);
    }
  }
  for (const int64_t stride : {8, 9}) {
    ConvInputs in = Draw({2, 40, 50, 16}, {16, 3, 3, 16});
    in.filter.stride = {stride, stride};
    ExpectAccurate(in);
  }
}

TEST_P(ConvTest, F32KeepsItsRange) {
  for (const auto& [of_x, of_weight] :
       {std::pair{1e20F, 1e-3F}, {1e-20F, 1e3F}, {1e-9F, 1e-9F}, {1e-3F, 1e20F}}) {
    for (ConvInputs& in : OfEachKind()) {
      for (float& value : in.x.values) value *= of_x;
      for (float& value : in.filter.weight.values) value *= of_weight;
      in.filter.bias.reset();
      ExpectAccurate(in);
    }
  }
}

TEST_P(ConvTest, WhatIsNotFiniteReachesOnlyTheSumsThatItIsIn) {
  for (const DType dtype : kDTypes) {
    for (ConvInputs& in : OfEachKind(dtype)) {
      in.x.values[in.x.values.size() / 3 - 1] = std::numeric_limits<float>::quiet_NaN();
      in.x.values[in.x.values.size() / 2] = std::numeric_limits<float>::infinity();
      HostTensor out = Run(in).value();
      std::vector<double> expected = in.Expected().values;
      for (size_t i = 0; i < expected.size(); ++i) {
        ASSERT_EQ(std::isfinite(out.values[i]), std::isfinite(expected[i])) << in << " at " << i;
        if (!std::isfinite(expected[i])) expected[i] = out.values[i] = 0;
      }
      EXPECT_LE(reference::MeasureError(out, expected).whole,
                reference::LinearBound(dtype).accurate)
          << in;
    }
  }
}

TEST_P(ConvTest, NarrowOutputsAreRoundedOnceOrOverflow) {
  for (ConvInputs& in : OfEachKind()) {
    const HostTensor wide = Run(in).value();
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      EXPECT_TRUE(SameBits(Run(in, dtype).value(), wide.As(dtype))) << in;
    }
    in.filter.bias->values.back() = 70000;
    EXPECT_EQ(Run(in, DType::kF16).status().code(), absl::StatusCode::kOutOfRange) << in;
  }
}

TEST_P(ConvTest, AnEmptyBatchGivesAnEmptyResult) {
  EXPECT_EQ(Run(Draw({0, 5, 6, 8}, {4, 3, 3, 8})).value().shape, (Sizes{0, 5, 6, 4}));
}

TERND_IN_ACCURATE_MODE(ConvTest);

TEST(ConvOpTest, NamesWhatIsWrong) {
  auto tensor = [](const Sizes& shape) { return HostTensor{DType::kF32, shape}.Unplaced(); };
  auto validate = [&](auto edit) {
    ConvOp op{tensor({1, 5, 5, 6}), tensor({4, 3, 3, 6})};
    edit(op);
    return op.Validate();
  };
  EXPECT_TRUE(validate([](ConvOp&) {}).ok());
  EXPECT_TRUE(Rejects(validate([&](ConvOp& op) { op.x = tensor({5, 6}); }), "1 to 3 sizes"));
  EXPECT_TRUE(Rejects(validate([&](ConvOp& op) { op.x = tensor({1, 0, 5, 6}); }), "empty"));
  EXPECT_TRUE(Rejects(validate([&](ConvOp& op) { op.weight = tensor({4, 3, 6}); }), "2 kernel"));
  EXPECT_TRUE(Rejects(validate([&](ConvOp& op) { op.weight = tensor({4, 6, 3, 3}); }), "last"));
  EXPECT_TRUE(Rejects(validate([&](ConvOp& op) { op.bias = tensor({6}); }), "bias"));
  EXPECT_TRUE(Rejects(validate([](ConvOp& op) { op.groups = 3; }), "groups is 3"));
  EXPECT_TRUE(Rejects(validate([](ConvOp& op) { op.groups = 0; }), "groups is 0"));
  EXPECT_TRUE(Rejects(validate([](ConvOp& op) { op.stride = {0}; }), "stride has 0"));
  EXPECT_TRUE(Rejects(validate([](ConvOp& op) { op.stride = {1, 1, 1}; }), "3 values"));
  EXPECT_TRUE(Rejects(validate([](ConvOp& op) { op.padding = {-1}; }), "padding has -1"));
  EXPECT_TRUE(Rejects(validate([](ConvOp& op) { op.dilation = {1, 3}; }), "spans 7"));
  EXPECT_TRUE(Rejects(validate([](ConvOp& op) { op.padding = {ConvOp::kMaxSpacing}; }), "result"));
}

}  // namespace
}  // namespace ternd::test
