#include "kernels/ops/qkv.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace ternd {
namespace {

std::string_view Axes(const Qkv& qkv) {
  if (qkv.jagged) return "[tokens, heads, head_dim], since there are seq_offsets";
  return qkv.layout == AttentionLayout::kBhsd ? "[batch, heads, tokens, head_dim]"
                                              : "[batch, tokens, heads, head_dim]";
}

Heads HeadsOf(const Qkv& qkv, const Tensor& tensor) {
  const bool heads_first = !qkv.jagged && qkv.layout == AttentionLayout::kBhsd;
  const absl::Span<const int64_t> sizes = tensor.shape.sizes().last(3);
  const int64_t dim = sizes[2];
  const int64_t inner_stride = dim;
  const int64_t outer_stride = sizes[1] * dim;
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .batch = qkv.jagged ? 1 : tensor.shape[0],
          .heads = sizes[heads_first ? 0 : 1],
          .tokens = sizes[heads_first ? 1 : 0],
          .dim = dim,
          .batch_stride = sizes[0] * outer_stride,
          .head_stride = heads_first ? outer_stride : inner_stride,
          .token_stride = heads_first ? inner_stride : outer_stride};
}

std::vector<int64_t> WithHeadDim(const Shape& shape, int64_t dim) {
  std::vector<int64_t> sizes(shape.sizes().begin(), shape.sizes().end());
  sizes.back() = dim;
  return sizes;
}

absl::Status ExpectSame(std::string_view what, int64_t of_k, int64_t of_q) {
  if (of_k == of_q) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("k has %s %d but q has %d; they must match", what, of_k, of_q));
}

absl::Status ExpectHeadDim(std::string_view field, int64_t dim) {
  if (dim >= 1 && dim <= Qkv::kMaxHeadDim) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has head_dim %d; it must be from 1 to %d", field, dim, Qkv::kMaxHeadDim));
}

}  // namespace

absl::Status Qkv::Validate() const {
  const int rank = jagged ? 3 : 4;
  ABSL_RETURN_IF_ERROR(ExpectRank("q", q.shape, rank, Axes(*this)));
  ABSL_RETURN_IF_ERROR(ExpectRank("k", k.shape, rank, Axes(*this)));
  ABSL_RETURN_IF_ERROR(ExpectRank("v", v.shape, rank, Axes(*this)));
  const auto [queries, keys, values] = AsHeads();
  ABSL_RETURN_IF_ERROR(ExpectSame("batch size", keys.batch, queries.batch));
  if (keys.heads != queries.heads && (keys.heads == 0 || queries.heads % keys.heads != 0)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "k has head count %d but q has %d; k's must divide q's", keys.heads, queries.heads));
  }
  ABSL_RETURN_IF_ERROR(ExpectSame("head_dim", keys.dim, queries.dim));
  ABSL_RETURN_IF_ERROR(ExpectShape("v", v.shape, WithHeadDim(k.shape, values.dim),
                                   "k's shape with its own head_dim"));
  ABSL_RETURN_IF_ERROR(ExpectHeadDim("q", queries.dim));
  ABSL_RETURN_IF_ERROR(ExpectHeadDim("v", values.dim));
  if (k.dtype != q.dtype || v.dtype != q.dtype) {
    return absl::InvalidArgumentError(
        absl::StrFormat("q, k and v have types %s, %s and %s; they must match", Name(q.dtype),
                        Name(k.dtype), Name(v.dtype)));
  }
  return ResultShape().status();
}

absl::Status Qkv::CheckSupport(const DeviceInfo& device) const {
  const int64_t dim = std::max(q.shape.sizes().back(), v.shape.sizes().back());
  if (dim <= device.max_head_dim) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat("head_dim is %d, and %s takes at most %d", dim,
                                                  device.id, device.max_head_dim));
}

std::array<Heads, 3> Qkv::AsHeads() const {
  return {HeadsOf(*this, q), HeadsOf(*this, k), HeadsOf(*this, v)};
}

AttentionSize Qkv::Size(bool hides_keys) const {
  const auto [queries, keys, values] = AsHeads();
  return {queries.tokens, keys.tokens, queries.dim, !hides_keys && values.dim == queries.dim};
}

absl::StatusOr<Shape> Qkv::ResultShape() const {
  return Shape::Make("the result", WithHeadDim(q.shape, v.shape.sizes().back()));
}

absl::StatusOr<Tensor> Qkv::Attend(Backend& backend, std::optional<float> scale, DType out_dtype,
                                   Precision precision, absl::Span<const Sequence> sequences,
                                   absl::FunctionRef<absl::Status(AttendStep&)> complete) const {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, ResultShape());
  Tensor out{out_dtype, shape};
  if (q.bytes() == 0 || k.bytes() == 0) {
    ABSL_RETURN_IF_ERROR(backend.Upload(absl::Cord(std::string(out.bytes(), 0)), out));
    return out;
  }
  ABSL_ASSIGN_OR_RETURN(out, backend.workspace().NewTensor(out_dtype, shape));
  const auto [queries, keys, values] = AsHeads();
  AttendStep step{.q = queries,
                  .k = keys,
                  .v = values,
                  .out = HeadsOf(*this, out),
                  .scale = scale.value_or(1 / std::sqrt(static_cast<float>(queries.dim))),
                  .precision = precision,
                  .sequences = sequences.empty() ? nullptr : sequences.data(),
                  .sequence_count = std::ssize(sequences)};
  ABSL_RETURN_IF_ERROR(complete(step));
  ABSL_RETURN_IF_ERROR(backend.Attend(step));
  return out;
}

absl::Status ExpectFinite(std::string_view field, std::optional<float> value) {
  if (!value || std::isfinite(*value)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s is %g; it must be finite", field, *value));
}

absl::StatusOr<ScoreAxes> BroadcastStrides(std::string_view field, const Shape& shape,
                                           const ScoreAxes& sizes) {
  ScoreAxes strides{};
  const int missing = static_cast<int>(sizes.size()) - shape.rank();
  bool fits = missing >= 0;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; fits && axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    fits = shape[axis] == sizes[missing + axis];
    strides[missing + axis] = stride;
    stride *= shape[axis];
  }
  if (fits) return strides;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has shape %v; it must broadcast to [batch, heads, queries, keys] = [%s]",
                      field, shape, absl::StrJoin(sizes, ", ")));
}

}  // namespace ternd
