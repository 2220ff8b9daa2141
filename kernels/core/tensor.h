#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/core/types.h"
#include "kernels/core/views.h"

namespace ternd {

// Sizes that are known to be sound: none is negative, and no product of them overflows.
class Shape {
 public:
  static constexpr int kMaxRank = 8;
  static constexpr int64_t kMaxElements = int64_t{1} << 40;

  // Returns InvalidArgument, naming `field`, for sizes that are not sound.
  static absl::StatusOr<Shape> Make(std::string_view field, absl::Span<const int64_t> sizes);

  // The shape of a scalar.
  Shape() = default;

  int rank() const { return static_cast<int>(sizes_.size()); }
  int64_t operator[](int axis) const { return sizes_[axis]; }
  absl::Span<const int64_t> sizes() const { return sizes_; }
  int64_t elements() const;

  bool operator==(const Shape&) const = default;

  // Prints as "[2, 3]".
  template <class Sink>
  friend void AbslStringify(Sink& sink, const Shape& shape) {
    sink.Append(ToString(shape.sizes_));
  }

 private:
  static std::string ToString(absl::Span<const int64_t> sizes);

  absl::InlinedVector<int64_t, 4> sizes_;
};

// A dense row-major array. `data` is null until the tensor is placed in a backend's memory, so
// that a call can be validated before anything is allocated.
struct Tensor {
  DType dtype = DType::kF32;
  Shape shape;
  std::byte* data = nullptr;

  int64_t bytes() const { return shape.elements() * SizeOf(dtype); }

  // The last axis as columns, and all others as rows.
  Matrix AsMatrix() const;

  const float* floats() const { return reinterpret_cast<const float*>(data); }
};

// Returns InvalidArgument unless `field` has the `expected` shape, which `meaning` spells out
// for the message, as in "[tokens, head_dim / 2]".
absl::Status ExpectShape(std::string_view field, const Shape& shape,
                         absl::Span<const int64_t> expected, std::string_view meaning);

// The same for the number of axes alone.
absl::Status ExpectRank(std::string_view field, const Shape& shape, int rank,
                        std::string_view meaning);

}  // namespace ternd
