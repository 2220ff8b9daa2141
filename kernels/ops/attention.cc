#include "kernels/ops/attention.h"

#include <cmath>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {
namespace {

Heads AsHeads(const Tensor& tensor, AttentionLayout layout) {
  const Shape& shape = tensor.shape;
  const int64_t dim = shape[3];
  const int64_t inner_stride = dim;
  const int64_t outer_stride = shape[2] * dim;
  const bool heads_first = layout == AttentionLayout::kBhsd;
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .batch = shape[0],
          .heads = shape[heads_first ? 1 : 2],
          .tokens = shape[heads_first ? 2 : 1],
          .dim = dim,
          .batch_stride = shape[1] * outer_stride,
          .head_stride = heads_first ? outer_stride : inner_stride,
          .token_stride = heads_first ? inner_stride : outer_stride};
}

absl::Status ExpectSame(std::string_view what, int64_t of_k, int64_t of_q) {
  if (of_k == of_q) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("k has %s %d but q has %d; they must match", what, of_k, of_q));
}

}  // namespace

absl::Status AttentionOp::Validate() const {
  const std::string_view axes = layout == AttentionLayout::kBhsd
                                    ? "[batch, heads, tokens, head_dim]"
                                    : "[batch, tokens, heads, head_dim]";
  ABSL_RETURN_IF_ERROR(ExpectRank("q", q.shape, 4, axes));
  ABSL_RETURN_IF_ERROR(ExpectRank("k", k.shape, 4, axes));
  const Heads queries = AsHeads(q, layout);
  const Heads keys = AsHeads(k, layout);
  ABSL_RETURN_IF_ERROR(ExpectSame("batch size", keys.batch, queries.batch));
  ABSL_RETURN_IF_ERROR(ExpectSame("head count", keys.heads, queries.heads));
  ABSL_RETURN_IF_ERROR(ExpectSame("head_dim", keys.dim, queries.dim));
  ABSL_RETURN_IF_ERROR(ExpectShape("v", v.shape, k.shape.sizes(), "k's shape"));
  if (queries.dim < 1 || queries.dim > kMaxHeadDim) {
    return absl::InvalidArgumentError(
        absl::StrFormat("q has head_dim %d; it must be from 1 to %d", queries.dim, kMaxHeadDim));
  }
  if (k.dtype != q.dtype || v.dtype != q.dtype) {
    return absl::InvalidArgumentError(
        absl::StrFormat("q, k and v have types %s, %s and %s; they must match", Name(q.dtype),
                        Name(k.dtype), Name(v.dtype)));
  }
  if (scale && !std::isfinite(*scale)) {
    return absl::InvalidArgumentError(absl::StrFormat("scale is %g; it must be finite", *scale));
  }
  return absl::OkStatus();
}

absl::Status AttentionOp::CheckSupport(const DeviceInfo& device) const {
  if (q.shape[3] <= device.max_head_dim) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat("head_dim is %d, and %s takes at most %d",
                                                  q.shape[3], device.id, device.max_head_dim));
}

Precision AttentionOp::ChoosePrecision(const Device& device, Precision wanted) {
  precision = device.AttentionPrecision(
      wanted, {AsHeads(q, layout).tokens, AsHeads(k, layout).tokens, q.shape[3]});
  return precision;
}

absl::StatusOr<Tensor> AttentionOp::Run(Backend& backend) const {
  Tensor out{out_dtype, q.shape};
  if (q.bytes() == 0 || k.bytes() == 0) {
    ABSL_RETURN_IF_ERROR(backend.Upload(absl::Cord(std::string(out.bytes(), 0)), out));
    return out;
  }
  ABSL_ASSIGN_OR_RETURN(out, backend.workspace().NewTensor(out_dtype, q.shape));
  ABSL_RETURN_IF_ERROR(backend.Attend({
      .q = AsHeads(q, layout),
      .k = AsHeads(k, layout),
      .v = AsHeads(v, layout),
      .out = AsHeads(out, layout),
      .scale = scale.value_or(1 / std::sqrt(static_cast<float>(q.shape[3]))),
      .precision = precision,
  }));
  return out;
}

}  // namespace ternd
