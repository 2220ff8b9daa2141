#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/formats/tq2_0_g128.h"

namespace ternd {

enum class WeightFormat : uint8_t { kTq2_0_g128 };

// The name that clients use, such as "tq2_0_g128".
std::string_view Name(WeightFormat format);
absl::StatusOr<WeightFormat> ParseWeightFormat(std::string_view name);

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
  int64_t bytes() const;

  // Returns InvalidArgument unless that is the size of such a weight.
  absl::Status ExpectBytes(int64_t size) const;

 private:
  WeightType(WeightFormat format, int64_t rows, int64_t columns)
      : format_(format), rows_(rows), columns_(columns) {}

  WeightFormat format_;
  int64_t rows_, columns_;
};

// A weight as it was uploaded, known to be valid. Immutable.
class HostWeight {
 public:
  // Returns InvalidArgument for a wrong length or a scale that is not finite.
  static absl::StatusOr<HostWeight> Make(const WeightType& type, std::vector<uint8_t> bytes);

  const WeightType& type() const { return type_; }
  absl::Span<const uint8_t> bytes() const { return bytes_; }

  // Row by row.
  absl::Span<const TernaryBlock> blocks() const {
    return {reinterpret_cast<const TernaryBlock*>(bytes_.data()),
            bytes_.size() / sizeof(TernaryBlock)};
  }

 private:
  HostWeight(const WeightType& type, std::vector<uint8_t> bytes)
      : type_(type), bytes_(std::move(bytes)) {}

  WeightType type_;
  std::vector<uint8_t> bytes_;
};

}  // namespace ternd
