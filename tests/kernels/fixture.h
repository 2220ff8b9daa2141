#pragma once

#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>

#include "tests/kernels/runner.h"
#include "tests/reference/error.h"
#include "tests/reference/synthetic.h"

namespace ternd::test {

using reference::AttentionInputs;
using reference::HostTensor;
using reference::HstuInputs;
using reference::StackInputs;

inline constexpr std::array kDTypes = {DType::kF32, DType::kF16, DType::kBF16};

// On and just past the tile sizes of both backends.
inline constexpr std::array kTokenCounts = {1, 2, 8, 16, 17, 63, 129, 257, 1537};

struct Target {
  std::string_view device;
  Precision precision;

  // Ends a test's name, as in "cuda_fast".
  friend std::ostream& operator<<(std::ostream& out, const Target& target) {
    return out << target.device << '_' << Name(target.precision);
  }
};

// "cpu_avx2" is the CPU held to the instructions of an x86 processor without AVX-512.
inline constexpr std::array kTargets = {
    Target{"cpu", Precision::kAccurate}, Target{"cpu", Precision::kFast},
    Target{"cpu_avx2", Precision::kAccurate}, Target{"cuda", Precision::kAccurate},
    Target{"cuda", Precision::kFast}};

// Shapes and types, for failure messages.
std::string Describe(const LinearInputs& inputs);
std::string Describe(const AttentionInputs& inputs);
std::string Describe(const HstuInputs& inputs);
std::string Describe(const StackInputs& inputs);

testing::AssertionResult SameBits(const HostTensor& a, const HostTensor& b);

// Runs on one device in one precision. Without a GPU the CUDA tests are skipped, unless the
// environment has TERND_REQUIRE_GPU=1.
class KernelTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  static Precision precision() { return GetParam().precision; }
  Device& device() { return *device_; }
  Runner& runner() { return *runner_; }

  // The result of a call that must succeed. Otherwise the test fails, and the result is empty.
  template <class Inputs>
  HostTensor Compute(const Inputs& inputs, DType out_dtype = DType::kF32) {
    absl::StatusOr<HostTensor> result = runner().Run(inputs, out_dtype);
    EXPECT_TRUE(result.ok()) << Describe(inputs) << ": " << result.status();
    return std::move(result).value_or(HostTensor{});
  }

  template <class Inputs>
  void ExpectNarrowOutputsAreRoundedOnce(const Inputs& inputs) {
    const HostTensor wide = Compute(inputs);
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      EXPECT_TRUE(SameBits(Compute(inputs, dtype), wide.As(dtype))) << Describe(inputs);
    }
  }

  template <class Inputs>
  void ExpectF16Overflow(const Inputs& inputs) {
    EXPECT_EQ(runner().Run(inputs, DType::kF16).status().code(), absl::StatusCode::kOutOfRange)
        << Describe(inputs);
  }

  reference::Random random_{20260104};

 private:
  Device* device_ = nullptr;
  std::optional<Runner> runner_;
};

#define TERND_ON_EVERY_TARGET(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(kTargets), testing::PrintToStringParamName())

// For what has no fast mode.
#define TERND_IN_ACCURATE_MODE(suite)                                                       \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(kTargets[0], kTargets[2], kTargets[3]), \
                           testing::PrintToStringParamName())

}  // namespace ternd::test
