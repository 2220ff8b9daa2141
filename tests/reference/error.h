#pragma once

#include <cstdint>
#include <ostream>

#include "absl/types/span.h"
#include "kernels/core/types.h"
#include "tests/reference/host_tensor.h"

// How error is measured, and how much of it each precision allows.
namespace ternd::reference {

// |result - expected| / |expected| in the L2 norm. It is infinite where the sizes differ or a value
// is not finite, and where `expected` is zero but `result` is not.
struct Error {
  double whole = 0;
  double worst_row = 0;  // Rows lie along the last axis.
  int64_t worst_row_index = 0;
};

std::ostream& operator<<(std::ostream& out, const Error& error);

Error MeasureError(const HostTensor& result, absl::Span<const double> expected);

// The error of what was added to `input`, since outliers in a block's stream would hide anything.
Error MeasureUpdateError(const HostTensor& result, absl::Span<const double> expected,
                         const HostTensor& input);

struct Bound {
  double accurate, fast;

  constexpr double For(Precision precision) const {
    return precision == Precision::kFast ? fast : accurate;
  }
};

// On the update, with F32 output.
inline constexpr Bound kOneBlockBound{0.006, 0.03};
inline constexpr Bound kWorstTokenBound{0.01, 0.04};
inline constexpr Bound kTwentyBlocksBound{0.012, 0.055};

// On unit-variance inputs of the given type.
constexpr Bound LinearBound(DType input) { return {input == DType::kBF16 ? 0.005 : 0.002, 0.015}; }
constexpr Bound AttentionBound(DType input) { return {LinearBound(input).accurate, 0.045}; }

}  // namespace ternd::reference
