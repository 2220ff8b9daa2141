#include "kernels/ops/attention.h"

#include <array>
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace ternd {
namespace {

std::string_view Axes(const AttentionOp& op) {
  if (op.sequences.jagged()) return "[tokens, heads, head_dim], since there are seq_offsets";
  return op.layout == AttentionLayout::kBhsd ? "[batch, heads, tokens, head_dim]"
                                             : "[batch, tokens, heads, head_dim]";
}

// A jagged batch is read as one batch entry.
Heads AsHeads(const AttentionOp& op, const Tensor& tensor) {
  const bool jagged = op.sequences.jagged();
  const bool heads_first = !jagged && op.layout == AttentionLayout::kBhsd;
  const absl::Span<const int64_t> sizes = tensor.shape.sizes().last(3);
  const int64_t dim = sizes[2];
  const int64_t inner_stride = dim;
  const int64_t outer_stride = sizes[1] * dim;
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .batch = jagged ? 1 : tensor.shape[0],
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
  if (dim >= 1 && dim <= AttentionOp::kMaxHeadDim) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s has head_dim %d; it must be from 1 to %d",
                                                    field, dim, AttentionOp::kMaxHeadDim));
}

absl::Status ValidateTensors(const AttentionOp& op) {
  const int rank = op.sequences.jagged() ? 3 : 4;
  ABSL_RETURN_IF_ERROR(ExpectRank("q", op.q.shape, rank, Axes(op)));
  ABSL_RETURN_IF_ERROR(ExpectRank("k", op.k.shape, rank, Axes(op)));
  ABSL_RETURN_IF_ERROR(ExpectRank("v", op.v.shape, rank, Axes(op)));
  const Heads q = AsHeads(op, op.q), k = AsHeads(op, op.k), v = AsHeads(op, op.v);
  ABSL_RETURN_IF_ERROR(ExpectSame("batch size", k.batch, q.batch));
  if (k.heads != q.heads && (k.heads == 0 || q.heads % k.heads != 0)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("k has head count %d but q has %d; k's must divide q's", k.heads, q.heads));
  }
  ABSL_RETURN_IF_ERROR(ExpectSame("head_dim", k.dim, q.dim));
  ABSL_RETURN_IF_ERROR(ExpectShape("v", op.v.shape, WithHeadDim(op.k.shape, v.dim),
                                   "k's shape with its own head_dim"));
  ABSL_RETURN_IF_ERROR(ExpectHeadDim("q", q.dim));
  ABSL_RETURN_IF_ERROR(ExpectHeadDim("v", v.dim));
  if (k.dtype == q.dtype && v.dtype == q.dtype) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("q, k and v have types %s, %s and %s; they must match", Name(q.dtype),
                      Name(k.dtype), Name(v.dtype)));
}

// The strides with which a mask of this shape broadcasts over the scores of q and k.
absl::StatusOr<MaskView> Broadcast(const Shape& shape, const Heads& q, const Heads& k) {
  const std::array scores = {q.batch, q.heads, q.tokens, k.tokens};
  std::array<int64_t, scores.size()> strides{};
  const int missing = static_cast<int>(scores.size()) - shape.rank();
  bool fits = missing >= 0;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; fits && axis >= 0; stride *= shape[axis--]) {
    if (shape[axis] == 1) continue;
    fits = shape[axis] == scores[missing + axis];
    strides[missing + axis] = stride;
  }
  if (fits) return MaskView{nullptr, strides[0], strides[1], strides[2], strides[3]};
  return absl::InvalidArgumentError(absl::StrFormat(
      "mask has shape %v; it must broadcast to [batch, heads, queries, keys] = [%s]", shape,
      absl::StrJoin(scores, ", ")));
}

// The first thing in the op that needs DeviceInfo::attention_options, or nothing.
std::string_view FirstOption(const AttentionOp& op) {
  const Heads q = AsHeads(op, op.q), v = AsHeads(op, op.v);
  if (op.sequences.jagged()) return "seq_offsets";
  if (!op.sequences.key_lengths.empty()) return "key_lengths";
  if (op.mask) return "a mask";
  if (op.causal != Causal::kNone) return "a causal mask";
  if (v.heads != q.heads) return "grouped heads";
  return v.dim != q.dim ? "another head_dim in v" : "";
}

absl::Status PlaceMask(const AttentionMask& mask, Backend& backend, AttendStep& step) {
  ABSL_ASSIGN_OR_RETURN(step.mask, Broadcast(mask.shape, step.q, step.k));
  ABSL_ASSIGN_OR_RETURN(const std::byte* const data, backend.UploadBytes(mask.bytes));
  step.mask.data = reinterpret_cast<const uint8_t*>(data);
  return absl::OkStatus();
}

absl::Status PlaceSequences(const SequenceBounds& bounds, Backend& backend, AttendStep& step) {
  const std::vector<Sequence> list = bounds.List(step.q, step.k);
  if (list.empty()) return absl::OkStatus();
  const std::string_view bytes(reinterpret_cast<const char*>(list.data()),
                               list.size() * sizeof(Sequence));
  ABSL_ASSIGN_OR_RETURN(const std::byte* const data, backend.UploadBytes(absl::Cord(bytes)));
  step.sequences = reinterpret_cast<const Sequence*>(data);
  step.sequence_count = std::ssize(list);
  return absl::OkStatus();
}

}  // namespace

absl::Status AttentionOp::Validate() const {
  ABSL_RETURN_IF_ERROR(ValidateTensors(*this));
  if (scale && !std::isfinite(*scale)) {
    return absl::InvalidArgumentError(absl::StrFormat("scale is %g; it must be finite", *scale));
  }
  const Heads queries = AsHeads(*this, q), keys = AsHeads(*this, k);
  ABSL_RETURN_IF_ERROR(sequences.Validate(queries, keys));
  if (equal_lengths) {
    ABSL_RETURN_IF_ERROR(sequences.ExpectEqualLengths(queries, keys));
  }
  if (mask && sequences.jagged()) {
    return absl::InvalidArgumentError(
        "a jagged batch takes no mask; leave out mask or seq_offsets");
  }
  if (mask) {
    ABSL_RETURN_IF_ERROR(Broadcast(mask->shape, queries, keys).status());
  }
  return ResultShape().status();
}

absl::Status AttentionOp::CheckSupport(const DeviceInfo& device) const {
  const std::string_view option = FirstOption(*this);
  if (!option.empty() && !device.attention_options) {
    return absl::UnimplementedError(
        absl::StrFormat("%s has no kernel for attention with %s", device.id, option));
  }
  const int64_t dim = q.shape.sizes().back();
  if (dim <= device.max_head_dim) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat("head_dim is %d, and %s takes at most %d", dim,
                                                  device.id, device.max_head_dim));
}

absl::StatusOr<Shape> AttentionOp::ResultShape() const {
  return Shape::Make("the result", WithHeadDim(q.shape, v.shape.sizes().back()));
}

Precision AttentionOp::ChoosePrecision(const Device& device, Precision wanted) {
  const Heads queries = AsHeads(*this, q);
  precision =
      device.AttentionPrecision(wanted, {queries.tokens, AsHeads(*this, k).tokens, queries.dim});
  return precision;
}

absl::StatusOr<Tensor> AttentionOp::Run(Backend& backend) const {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, ResultShape());
  Tensor out{out_dtype, shape};
  if (q.bytes() == 0 || k.bytes() == 0) {
    ABSL_RETURN_IF_ERROR(backend.Upload(absl::Cord(std::string(out.bytes(), 0)), out));
    return out;
  }
  ABSL_ASSIGN_OR_RETURN(out, backend.workspace().NewTensor(out_dtype, shape));
  AttendStep step{
      .q = AsHeads(*this, q),
      .k = AsHeads(*this, k),
      .v = AsHeads(*this, v),
      .out = AsHeads(*this, out),
      .scale = scale.value_or(1 / std::sqrt(static_cast<float>(q.shape.sizes().back()))),
      .precision = precision,
      .causal = causal,
  };
  if (mask) {
    ABSL_RETURN_IF_ERROR(PlaceMask(*mask, backend, step));
  }
  ABSL_RETURN_IF_ERROR(PlaceSequences(sequences, backend, step));
  ABSL_RETURN_IF_ERROR(backend.Attend(step));
  return out;
}

}  // namespace ternd
