#include "server/rpc/binder.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/rpc/wire.h"

namespace ternd {
namespace {

absl::StatusOr<DType> DecodeDType(std::string_view field, v1::DataType dtype) {
  if (dtype == v1::DATA_TYPE_F32) return DType::kF32;
  if (dtype == v1::DATA_TYPE_F16) return DType::kF16;
  if (dtype == v1::DATA_TYPE_BF16) return DType::kBF16;
  return UnknownValue(field, dtype, "DATA_TYPE_F32, DATA_TYPE_F16 or DATA_TYPE_BF16");
}

absl::Status ExpectBytes(std::string_view field, const v1::Tensor& source, const Shape& shape,
                         std::string_view type, int64_t bytes) {
  if (std::cmp_equal(source.data().size(), bytes)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s.data has %d bytes; shape %v in %s takes %d",
                                                    field, source.data().size(), shape, type,
                                                    bytes));
}

absl::Status DecodeOptions(const v1::CallOptions& options, Call& call) {
  if (!v1::Precision_IsValid(options.precision())) {
    return UnknownValue("options.precision", options.precision(),
                        "PRECISION_ACCURATE or PRECISION_FAST");
  }
  if (options.precision() == v1::PRECISION_FAST) call.wanted_precision = Precision::kFast;
  call.out_dtype = call.main_input().dtype;
  if (options.out_dtype() != v1::DATA_TYPE_UNSPECIFIED) {
    ABSL_ASSIGN_OR_RETURN(call.out_dtype, DecodeDType("options.out_dtype", options.out_dtype()));
  }
  return absl::OkStatus();
}

absl::Status ExpectResultFits(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, call.ResultShape());
  const int64_t bytes = Tensor{call.out_dtype, shape}.bytes();
  if (bytes <= kMaxResultBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the result, %v in %s, would take %d bytes; a response holds at most %d, so split the call",
      shape, Name(call.out_dtype), bytes, kMaxResultBytes));
}

}  // namespace

absl::Status Binder::Bind(std::string_view field, const v1::Tensor& source, Tensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(tensor.dtype, DecodeDType(absl::StrCat(field, ".dtype"), source.dtype()));
  ABSL_ASSIGN_OR_RETURN(tensor.shape, Shape::Make(field, source.shape()));
  ABSL_RETURN_IF_ERROR(
      ExpectBytes(field, source, tensor.shape, Name(tensor.dtype), tensor.bytes()));
  call_.Bind(source.data(), tensor);
  return absl::OkStatus();
}

absl::Status Binder::Bind(std::string_view field, std::string_view handle, Weight& weight) {
  absl::StatusOr<WeightLease> lease = engine_.store().Lease(handle);
  if (!lease.ok()) {
    return {lease.status().code(), absl::StrCat(field, ": ", lease.status().message())};
  }
  call_.Bind(*std::move(lease), weight);
  return absl::OkStatus();
}

absl::Status Binder::Bind(std::string_view field, const v1::Tensor& source, AttentionMask& mask) {
  if (source.dtype() != v1::DATA_TYPE_BOOL) {
    return UnknownValue(absl::StrCat(field, ".dtype"), source.dtype(), "DATA_TYPE_BOOL");
  }
  ABSL_ASSIGN_OR_RETURN(mask.shape, Shape::Make(field, source.shape()));
  mask.bytes = source.data();
  return ExpectBytes(field, source, mask.shape, "BOOL", mask.shape.elements());
}

absl::Status Binder::Finish(const v1::CallOptions& options) {
  ABSL_RETURN_IF_ERROR(DecodeOptions(options, call_));
  ABSL_RETURN_IF_ERROR(call_.Validate());
  return ExpectResultFits(call_);
}

absl::Status UnknownValue(std::string_view field, int value, std::string_view choices) {
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d; it must be %s", field, value, choices));
}

absl::Status ExpectAtMost(std::string_view field, int64_t entries, int64_t most) {
  if (entries <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has %d entries; the most is %d", field, entries, most));
}

}  // namespace ternd
