#include "kernels/ops/attention.h"

#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {
namespace {

Qkv TensorsOf(const AttentionOp& op) {
  return {op.q, op.k, op.v, op.layout, op.sequences.jagged()};
}

absl::StatusOr<ScoresView<uint8_t>> Broadcast(const AttentionMask& mask, const Heads& q,
                                              const Heads& k) {
  return BroadcastOverScores<uint8_t>("mask", mask.shape, {q.batch, q.heads, q.tokens, k.tokens});
}

// The first thing in the op that needs DeviceInfo::attention_options, or nothing.
std::string_view FirstOption(const AttentionOp& op) {
  const auto [q, k, v] = TensorsOf(op).AsHeads();
  if (op.sequences.jagged()) return "seq_offsets";
  if (!op.sequences.key_lengths.empty()) return "key_lengths";
  if (op.mask) return "a mask";
  if (op.causal != Causal::kNone) return "a causal mask";
  if (v.heads != q.heads) return "grouped heads";
  return v.dim != q.dim ? "another head_dim in v" : "";
}

absl::Status PlaceMask(const AttentionMask& mask, Backend& backend, AttendStep& step) {
  ABSL_ASSIGN_OR_RETURN(step.mask, Broadcast(mask, step.q, step.k));
  const std::byte* data = mask.data;
  if (data == nullptr) {
    ABSL_ASSIGN_OR_RETURN(data, backend.UploadBytes(mask.bytes));
  }
  step.mask.data = reinterpret_cast<const uint8_t*>(data);
  return absl::OkStatus();
}

}  // namespace

absl::Status AttentionOp::Validate() const {
  ABSL_RETURN_IF_ERROR(TensorsOf(*this).Validate());
  ABSL_RETURN_IF_ERROR(ExpectFinite("scale", scale));
  const auto [queries, keys, values] = TensorsOf(*this).AsHeads();
  ABSL_RETURN_IF_ERROR(sequences.Validate(queries, keys));
  if (equal_lengths) {
    ABSL_RETURN_IF_ERROR(sequences.ExpectEqualLengths(queries, keys));
  }
  if (mask && sequences.jagged()) {
    return absl::InvalidArgumentError(
        "a jagged batch takes no mask; leave out mask or seq_offsets");
  }
  if (mask) {
    ABSL_RETURN_IF_ERROR(Broadcast(*mask, queries, keys).status());
  }
  return absl::OkStatus();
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

absl::StatusOr<Shape> AttentionOp::ResultShape() const { return TensorsOf(*this).ResultShape(); }

Precision AttentionOp::ChoosePrecision(const Device& device, Precision wanted) {
  precision = device.AttentionPrecision(wanted, TensorsOf(*this).Size());
  return precision;
}

absl::StatusOr<Tensor> AttentionOp::Run(Backend& backend) const {
  auto complete = [&](AttendStep& step) -> absl::Status {
    step.causal = causal;
    if (mask) {
      ABSL_RETURN_IF_ERROR(PlaceMask(*mask, backend, step));
    }
    return PlaceSequences(sequences.List(step.q, step.k), backend, step);
  };
  return TensorsOf(*this).Attend(backend, scale, out_dtype, precision, complete);
}

}  // namespace ternd
