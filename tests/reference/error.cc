#include "tests/reference/error.h"

#include <cmath>
#include <limits>

namespace ternd::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Squares {
  double error = 0, expected = 0;

  double Ratio() const {
    if (error == 0) return 0;
    const double ratio = std::sqrt(error / expected);
    return std::isnan(ratio) ? kInfinity : ratio;
  }
};

// An empty `origin` stands for zeros.
Error Measure(const HostTensor& result, absl::Span<const double> expected,
              absl::Span<const float> origin) {
  if (result.values.size() != expected.size()) return {kInfinity, kInfinity};
  const int64_t columns = result.shape.empty() ? 1 : result.shape.back();
  Error error;
  Squares whole;
  for (int64_t first = 0; first < std::ssize(expected); first += columns) {
    Squares row;
    for (int64_t i = first; i < first + columns; ++i) {
      row.error += std::pow(result.values[i] - expected[i], 2);
      row.expected += std::pow(expected[i] - (origin.empty() ? 0 : origin[i]), 2);
    }
    if (row.Ratio() > error.worst_row) {
      error.worst_row = row.Ratio();
      error.worst_row_index = first / columns;
    }
    whole.error += row.error;
    whole.expected += row.expected;
  }
  error.whole = whole.Ratio();
  return error;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Error& error) {
  return out << "error " << error.whole << ", and " << error.worst_row << " in row "
             << error.worst_row_index;
}

Error MeasureError(const HostTensor& result, absl::Span<const double> expected) {
  return Measure(result, expected, {});
}

Error MeasureUpdateError(const HostTensor& result, absl::Span<const double> expected,
                         const HostTensor& input) {
  return Measure(result, expected, input.values);
}

}  // namespace ternd::reference
