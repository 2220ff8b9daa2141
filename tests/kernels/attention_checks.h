#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "tests/kernels/fixture.h"
#include "tests/kernels/jagged.h"

// What the tests of softmax attention and of HSTU attention share.
namespace ternd::test {

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// One wrong row could hide in the whole, so each is judged too. Where there should be zeros,
// nothing else will do.
inline testing::AssertionResult IsNear(const HostTensor& result,
                                       const std::vector<double>& expected, DType input,
                                       Precision precision) {
  // Far above rounding error, and below what one key too many or too few does to some row.
  constexpr double kWorstRowMargin = 0.045;
  // A row whose weights nearly vanish or cancel is judged against this share of a usual row's size.
  constexpr double kSmallestRow = 0.005;
  const double whole = reference::MeasureError(result, expected).whole;
  const double bound = reference::AttentionBound(input).For(precision);
  if (!(whole <= bound)) return testing::AssertionFailure() << "error " << whole;

  const auto dim = static_cast<size_t>(result.shape.back());
  const double mean_square =
      std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0) /
      static_cast<double>(expected.size());
  for (size_t first = 0; first < expected.size(); first += dim) {
    double error = 0, size = 0;
    for (size_t i = first; i < first + dim; ++i) {
      error += std::pow(result.values[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    if (size > 0) size += kSmallestRow * kSmallestRow * mean_square * static_cast<double>(dim);
    if (error <= std::pow(bound + kWorstRowMargin, 2) * size) continue;
    return testing::AssertionFailure()
           << "error " << std::sqrt(error / size) << " in row " << first / dim;
  }
  return testing::AssertionSuccess();
}

// A value that is not finite may spoil its own channel of a row, or the whole row.
inline bool AllFinite(absl::Span<const float> row) {
  return std::ranges::all_of(row, [](float value) { return std::isfinite(value); });
}

// Fills the first of three jagged sequences with huge values, and the last with NaN and infinity.
inline void SpoilNeighbours(HostTensor& x, const Lengths& offsets) {
  const int64_t heads = x.shape[1];
  for (float& value : Rows(x, 0, offsets[1] * heads))
    value *= x.dtype == DType::kF16 ? 0x1p12F : 0x1p60F;
  for (float& value : Rows(x, offsets[2] * heads, (offsets[3] - offsets[2]) * heads)) {
    value = value < 0 ? kNan : kInfinity;
  }
}

inline std::vector<double> Expected(const AttentionInputs& in) { return reference::Attention(in); }
inline std::vector<double> Expected(const HstuInputs& in) { return reference::HstuAttention(in); }

// For each row of the result, something other than zero if it sees one of these rows of v.
template <class Inputs>
std::vector<double> Exposure(Inputs in, const Lengths& rows) {
  for (HostTensor* x : {&in.q, &in.k, &in.v}) {
    x->values.assign(x->values.size() / x->shape.back(), x == &in.v ? 0 : 1);
    x->shape.back() = 1;
  }
  for (const int64_t row : rows) in.v.values[row] = 1;
  return Expected(in);
}

struct Poison {
  bool in_keys;  // Or else in the values.
  float value;
};

inline constexpr std::array kPoisons = {Poison{true, kNan}, Poison{false, kNan},
                                        Poison{true, kInfinity}, Poison{false, -kInfinity},
                                        Poison{false, kInfinity}};

// Spoils one element in each of those rows of k or v.
template <class Inputs, class Compute>
void ExpectPoisonToReachOnlyThoseWhoSeeIt(Inputs in, const Lengths& rows, Poison poison,
                                          Precision precision, Compute compute) {
  constexpr int kChannel = 3;
  SCOPED_TRACE(testing::Message() << Describe(in) << ", " << poison.value << " in "
                                  << (poison.in_keys ? 'k' : 'v'));
  const std::vector<double> exposure = Exposure(in, rows);
  std::vector<double> expected = Expected(in);
  for (const int64_t row : rows) Rows(poison.in_keys ? in.k : in.v, row)[kChannel] = poison.value;
  HostTensor result = compute(in);
  ASSERT_EQ(result.values.size(), expected.size());
  const int64_t dim = result.shape.back();
  for (int64_t row = 0; row < std::ssize(exposure); ++row) {
    if (exposure[row] == 0) continue;
    // An infinite key may also score minus infinity, and so have no weight.
    if (!poison.in_keys || std::isnan(poison.value)) {
      ASSERT_FALSE(AllFinite(Rows(result, row))) << "it is lost in row " << row;
    }
    std::ranges::fill(Rows(result, row), 0);
    std::fill_n(&expected[row * dim], dim, 0);
  }
  EXPECT_TRUE(IsNear(result, expected, in.q.dtype, precision));
}

}  // namespace ternd::test
