#include "kernels/formats/host_weight.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/core/tensor.h"

namespace ternd {

absl::StatusOr<WeightType> WeightType::Make(WeightFormat format, absl::Span<const int64_t> shape) {
  ABSL_ASSIGN_OR_RETURN(const Shape checked, Shape::Make("the weight", shape));
  ABSL_RETURN_IF_ERROR(ExpectRank("the weight", checked, 2, "[outputs, inputs]"));
  const int64_t rows = checked[0];
  const int64_t columns = checked[1];
  if (rows < 1 || rows > kMaxRows) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the weight has shape %v; its outputs must number from 1 to %d", checked, kMaxRows));
  }
  const int run = TraitsOf(format).run_weights;
  if (columns < 1 || columns > kMaxColumns || columns % run != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the weight has shape %v; its inputs must be a multiple of %d, from %d to %d", checked, run,
        run, kMaxColumns));
  }
  return WeightType(format, rows, columns);
}

int64_t WeightType::row_bytes() const {
  return columns_ / TraitsOf(format_).run_weights * TraitsOf(format_).run_bytes;
}

absl::Status WeightType::ExpectBytes(int64_t size) const {
  if (size == bytes()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the weight's data has %d bytes; shape [%d, %d] in %s takes %d", size, rows_,
                      columns_, Name(format_), bytes()));
}

absl::StatusOr<HostWeight> HostWeight::Make(const WeightType& type, std::vector<uint8_t> bytes) {
  ABSL_RETURN_IF_ERROR(type.ExpectBytes(std::ssize(bytes)));
  HostWeight weight(type, std::move(bytes));
  ABSL_RETURN_IF_ERROR(type.is_ternary() ? weight.ExpectFiniteScales()
                                         : weight.ExpectFiniteValues());
  return weight;
}

absl::Status HostWeight::ExpectFiniteScales() const {
  const auto* bad = std::ranges::find_if_not(blocks(), &TernaryBlock::HasFiniteScale);
  if (bad == blocks().end()) return absl::OkStatus();
  const int64_t groups = type_.columns() / TernaryBlock::kWeights;
  const int64_t index = bad - blocks().begin();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the weight's scale in row %d, group %d is %s; scales must be finite", index / groups,
      index % groups, (bad->scale_f16 & 0x3ff) != 0 ? "NaN" : "infinite"));
}

absl::Status HostWeight::ExpectFiniteValues() const {
  auto is_bad = [](float value) { return !std::isfinite(value); };
  std::vector<float> values(type_.columns());
  for (int64_t row = 0; row < type_.rows(); ++row) {
    DecodeRow(row, values.data());
    if (std::ranges::count_if(values, is_bad) == 0) continue;  // Unlike a search, it is vectorised.
    return absl::InvalidArgumentError(absl::StrFormat(
        "the weight's value in row %d, column %d is not finite; values and scales must be", row,
        std::ranges::find_if(values, is_bad) - values.begin()));
  }
  return absl::OkStatus();
}

void HostWeight::DecodeRow(int64_t row, float* to) const {
  const FormatTraits& traits = TraitsOf(type_.format());
  const uint8_t* run = &bytes_[row * type_.row_bytes()];
  for (int64_t first = 0; first < type_.columns(); first += traits.run_weights) {
    traits.decode(run, to + first);
    run += traits.run_bytes;
  }
}

std::optional<HostWeight> HostWeight::AsTernary() const {
  const FormatTraits& traits = TraitsOf(type_.format());
  if (type_.is_ternary() || traits.dtype) return std::nullopt;
  const WeightType type =
      *WeightType::Make(WeightFormat::kTq2_0_g128, {type_.rows(), type_.columns()});
  std::vector<uint8_t> bytes(type.bytes());
  auto* to = reinterpret_cast<TernaryBlock*>(bytes.data());
  for (size_t run = 0; run < bytes_.size(); run += traits.run_bytes) {
    if (!traits.to_ternary(&bytes_[run], to)) return std::nullopt;
    to += traits.run_weights / TernaryBlock::kWeights;
  }
  return HostWeight(type, std::move(bytes));
}

}  // namespace ternd
