#include "kernels/core/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace ternd {
namespace {

int64_t Product(absl::Span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

}  // namespace

absl::StatusOr<Shape> Shape::Make(std::string_view field, absl::Span<const int64_t> sizes) {
  if (sizes.size() > kMaxRank) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d axes; the most is %d", field, sizes.size(), kMaxRank));
  }
  // Zeros count as ones, so that the strides of an empty tensor are sound too.
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 0) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s has shape %s; sizes must not be negative", field, ToString(sizes)));
    }
    if (size > kMaxElements / product) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s has shape %s; the product of its sizes must be at most 2^40", field,
                          ToString(sizes)));
    }
    product *= std::max<int64_t>(size, 1);
  }
  Shape shape;
  shape.sizes_.assign(sizes.begin(), sizes.end());
  return shape;
}

int64_t Shape::elements() const { return Product(sizes_); }

std::string Shape::ToString(absl::Span<const int64_t> sizes) {
  return absl::StrCat("[", absl::StrJoin(sizes, ", "), "]");
}

Matrix Tensor::AsMatrix() const {
  if (shape.rank() == 0) return {data, dtype, 1, 1, 1};
  const int64_t columns = shape.sizes().back();
  return {data, dtype, Product(shape.sizes().first(shape.rank() - 1)), columns, columns};
}

absl::Status ExpectShape(std::string_view field, const Shape& shape,
                         absl::Span<const int64_t> expected, std::string_view meaning) {
  if (shape.sizes() == expected) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s has shape %v; it must be %s = [%s]", field,
                                                    shape, meaning, absl::StrJoin(expected, ", ")));
}

absl::Status ExpectRank(std::string_view field, const Shape& shape, int rank,
                        std::string_view meaning) {
  if (shape.rank() == rank) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has shape %v; it must be %s", field, shape, meaning));
}

}  // namespace ternd
