#include <cmath>
#include <limits>
#include <thread>

#include "tests/kernels/fixture.h"

namespace ternd::test {
namespace {

class BackendTest : public KernelTest {
 protected:
  // Calls `check` with inputs for each op.
  template <class Check>
  void ForEachOp(Check check) {
    auto normal = [&](std::vector<int64_t> shape) {
      return reference::NormalTensor(random_, std::move(shape));
    };
    check(LinearInputs{normal({2, 1024}), reference::RandomWeight(random_, 700, 1024)});
    check(LinearInputs{normal({300, 1024}), reference::RandomWeight(random_, 700, 1024)});
    check(
        AttentionInputs{normal({2, 3, 300, 64}), normal({2, 3, 600, 64}), normal({2, 3, 600, 64})});
    check(reference::RandomStack(random_, {200, 4, 128, 1536, 2}));
  }

  // A stack of no blocks only converts its input.
  StackInputs Conversion(std::vector<float> values, DType dtype = DType::kF32) {
    StackInputs in = reference::RandomStack(random_, {1, 1, 128, 128, 0});
    values.resize(128);
    in.h = HostTensor{DType::kF32, in.h.shape, std::move(values)}.As(dtype);
    return in;
  }
};

TEST_P(BackendTest, RepeatsItsBitsAndStopsAllocating) {
  ForEachOp([&](const auto& in) {
    const HostTensor first = Compute(in);
    EXPECT_TRUE(SameBits(Compute(in), first)) << Describe(in);
    const int64_t capacity = runner().backend().workspace().capacity();
    EXPECT_TRUE(SameBits(Compute(in), first)) << Describe(in);
    EXPECT_EQ(runner().backend().workspace().capacity(), capacity) << Describe(in);
  });
}

TEST_P(BackendTest, GivesTheSameBitsWhileAnotherBackendRuns) {
  ForEachOp([&](const auto& in) {
    const HostTensor alone = Compute(in);
    auto repeat = [&] {
      Runner runner(device(), precision());
      for (int i = 0; i < 3; ++i) {
        const absl::StatusOr<HostTensor> result = runner.Run(in);
        ASSERT_TRUE(result.ok()) << Describe(in) << ": " << result.status();
        EXPECT_TRUE(SameBits(*result, alone)) << Describe(in);
      }
    };
    const std::jthread other(repeat);
    repeat();
  });
}

TEST_P(BackendTest, ConvertsToNearestEven) {
  // Ties in F16 and in BF16, subnormals of F16, and the largest value that both hold.
  const std::vector<float> values = {1 + 0x1p-11F, 1 + 0x3p-11F, 1 + 0x1p-8F,
                                     -1 - 0x3p-8F, 0x1p-24F,     0x3p-25F,
                                     0x1p-26F,     -0.0F,        65280};
  for (const DType from : kDTypes) {
    const StackInputs in = Conversion(values, from);
    for (const DType to : kDTypes)
      EXPECT_TRUE(SameBits(Compute(in, to), in.h.As(to))) << Name(from);
  }
}

TEST_P(BackendTest, OnlyAFiniteValueThatRoundsToInfinityOverflowsF16) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  ExpectF16Overflow(Conversion({65520}));
  ExpectF16Overflow(Conversion({0, -1e30F}, DType::kBF16));
  const HostTensor result = Compute(Conversion({65519, -kInfinity, std::nanf("")}), DType::kF16);
  ASSERT_FALSE(result.values.empty());
  EXPECT_EQ(result.values[0], 65504);
  EXPECT_EQ(result.values[1], -kInfinity);
  EXPECT_TRUE(std::isnan(result.values[2]));
}

TEST_P(BackendTest, UploadGathersPiecesAndDownloadOutlivesTheBackend) {
  const HostTensor host = reference::NormalTensor(random_, {100'003});
  const std::string flat(host.Bytes());
  absl::Cord pieces;
  for (size_t first = 0; first < flat.size(); first += 4099) {
    pieces.Append(absl::MakeCordFromExternal(std::string_view(flat).substr(first, 4099), [] {}));
  }
  std::unique_ptr<Backend> backend = device().NewBackend().value();
  Tensor tensor = host.Unplaced();
  ASSERT_EQ(backend->Upload(pieces, tensor), absl::OkStatus());
  const absl::StatusOr<absl::Cord> bytes = backend->Download(tensor);
  backend.reset();
  ASSERT_EQ(bytes.status(), absl::OkStatus());
  EXPECT_TRUE(*bytes == flat);
}

TEST_P(BackendTest, AResidentWeightStaysSmall) {
  constexpr int64_t kSize = 1024;
  const auto weight = reference::RandomWeight(random_, kSize, kSize);
  const double bits = 8.0 * static_cast<double>(device().WeightBytes(*weight, precision()));
  EXPECT_LE(bits / (kSize * kSize), precision() == Precision::kFast ? 8.5 : 2.5);
  EXPECT_EQ(device().WeightPrecision(Precision::kAccurate, 4096), Precision::kAccurate);
}

TERND_ON_EVERY_TARGET(BackendTest);

}  // namespace
}  // namespace ternd::test
