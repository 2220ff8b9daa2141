#include "kernels/ops/attention.h"

#include "absl/status/status_macros.h"

namespace ternd {
namespace {

Qkv TensorsOf(const AttentionOp& op) {
  return {op.q, op.k, op.v, op.layout, op.sequences.jagged()};
}

absl::StatusOr<ScoresView<uint8_t>> Broadcast(const AttentionMask& mask, const Heads& q,
                                              const Heads& k) {
  return BroadcastOverScores<uint8_t>("mask", mask.shape, {q.batch, q.heads, q.tokens, k.tokens});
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
  return TensorsOf(*this).CheckSupport(device);
}

absl::StatusOr<Shape> AttentionOp::ResultShape() const { return TensorsOf(*this).ResultShape(); }

Precision AttentionOp::ChoosePrecision(const Device& device, Precision wanted) {
  const bool hides_keys =
      causal != Causal::kNone || mask || sequences.jagged() || !sequences.key_lengths.empty();
  precision = device.AttentionPrecision(wanted, TensorsOf(*this).Size(hides_keys));
  return precision;
}

absl::StatusOr<Tensor> AttentionOp::Run(Backend& backend) const {
  auto complete = [&](AttendStep& step) -> absl::Status {
    step.causal = causal;
    return mask ? PlaceMask(*mask, backend, step) : absl::OkStatus();
  };
  const auto [queries, keys, values] = TensorsOf(*this).AsHeads();
  return TensorsOf(*this).Attend(backend, scale, out_dtype, precision,
                                 sequences.List(queries, keys), complete);
}

}  // namespace ternd
