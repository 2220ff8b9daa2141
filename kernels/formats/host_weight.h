#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/formats/tq2_0_g128.h"
#include "kernels/formats/weight_format.h"

namespace ternd {

// The format and shape of a weight [rows, columns], known to fit each other.
class WeightType {
 public:
  // Far above any real layer. Sums of this many 8-bit products still fit 32 bits.
  static constexpr int64_t kMaxColumns = int64_t{1} << 17;
  static constexpr int64_t kMaxRows = int64_t{1} << 22;

  // Returns InvalidArgument, naming the cause.
  static absl::StatusOr<WeightType> Make(WeightFormat format, absl::Span<const int64_t> shape);

  WeightFormat format() const { return format_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t row_bytes() const;
  int64_t bytes() const { return rows_ * row_bytes(); }

  // Devices keep such a weight at 2 bits, or 8 in fast mode. Any other is dense to them: it takes
  // 16 bits, and is always accurate.
  bool is_ternary() const { return format_ == WeightFormat::kTq2_0_g128; }

  // Returns InvalidArgument unless that is the size of such a weight.
  absl::Status ExpectBytes(int64_t size) const;

 private:
  WeightType(WeightFormat format, int64_t rows, int64_t columns)
      : format_(format), rows_(rows), columns_(columns) {}

  WeightFormat format_;
  int64_t rows_, columns_;
};

// A weight in host memory, known to be valid. Immutable.
class HostWeight {
 public:
  // Returns InvalidArgument for a wrong length or a value that is not finite.
  static absl::StatusOr<HostWeight> Make(const WeightType& type, std::vector<uint8_t> bytes);

  const WeightType& type() const { return type_; }
  absl::Span<const uint8_t> bytes() const { return bytes_; }

  void DecodeRow(int64_t row, float* to) const;

  // The same values in tq2_0_g128, for a weight in another format of blocks that has no others.
  std::optional<HostWeight> AsTernary() const;

  // Of a ternary weight, row by row.
  absl::Span<const TernaryBlock> blocks() const {
    return {reinterpret_cast<const TernaryBlock*>(bytes_.data()),
            bytes_.size() / sizeof(TernaryBlock)};
  }

 private:
  HostWeight(const WeightType& type, std::vector<uint8_t> bytes)
      : type_(type), bytes_(std::move(bytes)) {}

  absl::Status ExpectFiniteScales() const;
  absl::Status ExpectFiniteValues() const;

  WeightType type_;
  std::vector<uint8_t> bytes_;
};

}  // namespace ternd
