#include "kernels/ops/hstu_attention.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/ops/qkv.h"
#include "kernels/ops/sequences.h"

namespace ternd {
namespace {

Qkv TensorsOf(const HstuAttentionOp& op) {
  return {op.q, op.k, op.v, AttentionLayout::kBshd, !op.seq_offsets.empty()};
}

int64_t CountSequences(const HstuAttentionOp& op) {
  return op.seq_offsets.empty() ? op.q.shape[0] : std::ssize(op.seq_offsets) - 1;
}

// AttendStep::sequences: none if each batch entry is one, and has no targets.
std::vector<Sequence> ListSequences(const HstuAttentionOp& op) {
  const auto [q, k, v] = TensorsOf(op).AsHeads();
  const int64_t count = CountSequences(op);
  SequenceBounds bounds{.seq_offsets = op.seq_offsets, .key_offsets = op.seq_offsets};
  if (bounds.jagged() && q.tokens != k.tokens) {
    for (int64_t i = 0; i <= count; ++i) bounds.seq_offsets[i] = q.tokens / count * i;
  } else if (!bounds.jagged()) {
    bounds.key_lengths.assign(op.num_targets.size(), k.tokens);
  }
  std::vector<Sequence> sequences = bounds.List(q, k);
  for (size_t i = 0; i < op.num_targets.size(); ++i) sequences[i].targets = op.num_targets[i];
  return sequences;
}

// The same, but with one batch entry to stand for all where they are alike.
std::vector<Sequence> DistinctSequences(const HstuAttentionOp& op) {
  std::vector<Sequence> sequences = ListSequences(op);
  if (sequences.empty() && CountSequences(op) > 0) {
    sequences.push_back({.queries = op.q.shape[1], .keys = op.k.shape[1]});
  }
  return sequences;
}

absl::Status ValidateLists(const HstuAttentionOp& op) {
  const auto [q, k, v] = TensorsOf(op).AsHeads();
  const int64_t count = CountSequences(op);
  if (!op.seq_offsets.empty()) {
    ABSL_RETURN_IF_ERROR(ValidateOffsets("seq_offsets", op.seq_offsets, "k", k.tokens));
    if (q.tokens != k.tokens && (count == 0 || q.tokens % count != 0)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "q has %d tokens; it must have k's %d, or equally many for each of %d sequences",
          q.tokens, k.tokens, count));
    }
  }
  if (op.num_targets.empty() || std::ssize(op.num_targets) == count) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("num_targets has %d entries; it must have %d, one for each sequence",
                      op.num_targets.size(), count));
}

absl::Status ValidateSequence(const HstuAttentionOp& op, const Sequence& sequence) {
  auto refuse = [&](std::string_view what, int64_t value, std::string_view rule) {
    return absl::InvalidArgumentError(absl::StrFormat("sequence %d has %d tokens but %s is %d; %s",
                                                      sequence.index, sequence.keys, what, value,
                                                      rule));
  };
  if (sequence.keys > op.max_seq_len) {
    return refuse("max_seq_len", op.max_seq_len, "no sequence may be longer");
  }
  if (sequence.queries > sequence.keys) {
    return refuse("its number of queries", sequence.queries,
                  "each query must be one of its tokens");
  }
  if (sequence.targets < 0 || sequence.targets > sequence.keys) {
    return refuse("num_targets", sequence.targets, "it must be from 0 to the number of tokens");
  }
  if (sequence.keys > 0 && op.mask.contextual_seq_len > sequence.keys - sequence.targets) {
    return refuse("contextual_seq_len plus num_targets",
                  op.mask.contextual_seq_len + sequence.targets, "both must fit in the sequence");
  }
  return absl::OkStatus();
}

absl::StatusOr<ScoresView<float>> BroadcastBias(const HstuAttentionOp& op) {
  const Shape& shape = op.bias->shape;
  auto size_from_end = [&](int axis) {
    return shape.rank() < axis ? 0 : shape[shape.rank() - axis];
  };
  // In cached inference, spare rows would be the first tokens' and be taken for the last ones'.
  const auto [q, k, v] = TensorsOf(op).AsHeads();
  int64_t queries = q.tokens < k.tokens ? 0 : size_from_end(2), keys = size_from_end(1);
  for (const Sequence& sequence : DistinctSequences(op)) {
    queries = std::max(queries, sequence.queries);
    keys = std::max(keys, sequence.keys);
  }
  return BroadcastOverScores<float>("bias", shape, {CountSequences(op), q.heads, queries, keys});
}

absl::StatusOr<Hstu> PlaceHstu(const HstuAttentionOp& op, Backend& backend) {
  Hstu hstu{.enabled = true, .mask = op.mask, .out_scale = 1 / static_cast<float>(op.max_seq_len)};
  if (op.bias) {
    ABSL_ASSIGN_OR_RETURN(hstu.bias, BroadcastBias(op));
    ABSL_ASSIGN_OR_RETURN(const Tensor bias, backend.As(DType::kF32, *op.bias));
    hstu.bias.data = bias.floats();
  }
  if (op.attn_scale) {
    ABSL_ASSIGN_OR_RETURN(const Tensor scales, backend.As(DType::kF32, *op.attn_scale));
    hstu.query_scales = scales.floats();
    hstu.query_scale_stride = scales.shape.elements() == 1 ? 0 : 1;
  }
  return hstu;
}

}  // namespace

absl::Status HstuAttentionOp::Validate() const {
  ABSL_RETURN_IF_ERROR(TensorsOf(*this).Validate());
  ABSL_RETURN_IF_ERROR(ExpectFinite("alpha", alpha));
  for (const auto& [field, value] : {std::pair{"max_seq_len", max_seq_len},
                                     {"contextual_seq_len", mask.contextual_seq_len},
                                     {"max_attn_len", mask.max_attn_len},
                                     {"min_full_attn_seq_len", mask.min_full_attn_seq_len}}) {
    if (value >= 0) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is %d; it must not be negative", field, value));
  }
  ABSL_RETURN_IF_ERROR(ValidateLists(*this));
  for (const Sequence& sequence : DistinctSequences(*this)) {
    ABSL_RETURN_IF_ERROR(ValidateSequence(*this, sequence));
  }
  if (attn_scale && attn_scale->shape.elements() != 1) {
    ABSL_RETURN_IF_ERROR(ExpectShape("attn_scale", attn_scale->shape,
                                     q.shape.sizes().first(q.shape.rank() - 2),
                                     "one number, or one for each query"));
  }
  return bias ? BroadcastBias(*this).status() : absl::OkStatus();
}

absl::Status HstuAttentionOp::CheckSupport(const DeviceInfo& device) const {
  return TensorsOf(*this).CheckSupport(device);
}

absl::StatusOr<Shape> HstuAttentionOp::ResultShape() const {
  return TensorsOf(*this).ResultShape();
}

Precision HstuAttentionOp::ChoosePrecision(const Device& device, Precision wanted) {
  precision = device.AttentionPrecision(wanted, TensorsOf(*this).Size(/*hides_keys=*/true));
  return precision;
}

absl::StatusOr<Tensor> HstuAttentionOp::Run(Backend& backend) const {
  auto complete = [&](AttendStep& step) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(step.hstu, PlaceHstu(*this, backend));
    return absl::OkStatus();
  };
  return TensorsOf(*this).Attend(backend, alpha, out_dtype, precision, ListSequences(*this),
                                 complete);
}

}  // namespace ternd
