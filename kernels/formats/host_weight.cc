#include "kernels/formats/host_weight.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "kernels/core/tensor.h"

namespace ternd {

std::string_view Name(WeightFormat /*format*/) { return "tq2_0_g128"; }

absl::StatusOr<WeightFormat> ParseWeightFormat(std::string_view name) {
  constexpr WeightFormat kFormat = WeightFormat::kTq2_0_g128;
  if (name == Name(kFormat)) return kFormat;
  return absl::InvalidArgumentError(absl::StrFormat(
      R"(format is "%s"; it must be "%s")", absl::CHexEscape(name.substr(0, 64)), Name(kFormat)));
}

absl::StatusOr<WeightType> WeightType::Make(WeightFormat format, absl::Span<const int64_t> shape) {
  ABSL_ASSIGN_OR_RETURN(const Shape checked, Shape::Make("the weight", shape));
  ABSL_RETURN_IF_ERROR(ExpectRank("the weight", checked, 2, "[outputs, inputs]"));
  const int64_t rows = checked[0];
  const int64_t columns = checked[1];
  if (rows < 1 || rows > kMaxRows) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the weight has shape %v; its outputs must number from 1 to %d", checked, kMaxRows));
  }
  if (columns < 1 || columns > kMaxColumns || columns % TernaryBlock::kWeights != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the weight has shape %v; its inputs must be a multiple of 128, from 128 to %d", checked,
        kMaxColumns));
  }
  return WeightType(format, rows, columns);
}

int64_t WeightType::bytes() const {
  return rows_ * (columns_ / TernaryBlock::kWeights) * static_cast<int64_t>(sizeof(TernaryBlock));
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
  const absl::Span<const TernaryBlock> blocks = weight.blocks();
  const auto* bad = std::ranges::find_if_not(blocks, &TernaryBlock::HasFiniteScale);
  if (bad == blocks.end()) return weight;
  const int64_t groups = type.columns() / TernaryBlock::kWeights;
  const int64_t index = bad - blocks.begin();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the weight's scale in row %d, group %d is %s; scales must be finite", index / groups,
      index % groups, (bad->scale_f16 & 0x3ff) != 0 ? "NaN" : "infinite"));
}

}  // namespace ternd
