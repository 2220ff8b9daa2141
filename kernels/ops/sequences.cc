#include "kernels/ops/sequences.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {
namespace {

int64_t Count(const SequenceBounds& bounds, const Heads& q) {
  return bounds.jagged() ? std::ssize(bounds.seq_offsets) - 1 : q.batch;
}

const std::vector<int64_t>& KeyOffsets(const SequenceBounds& bounds) {
  return bounds.key_offsets.empty() ? bounds.seq_offsets : bounds.key_offsets;
}

// Sequence i, with all its keys.
Sequence Padded(const SequenceBounds& bounds, const Heads& q, const Heads& k, int64_t i) {
  if (!bounds.jagged()) return {i, i, 0, q.tokens, 0, k.tokens};
  const std::vector<int64_t>& queries = bounds.seq_offsets;
  const std::vector<int64_t>& keys = KeyOffsets(bounds);
  return {i, 0, queries[i], queries[i + 1] - queries[i], keys[i], keys[i + 1] - keys[i]};
}

}  // namespace

absl::Status ValidateOffsets(std::string_view field, absl::Span<const int64_t> offsets,
                             std::string_view tensor, int64_t tokens) {
  if (offsets.front() != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s starts sequence 0 at %d; it must start at 0", field, offsets.front()));
  }
  for (int64_t i = 0; i + 1 < std::ssize(offsets); ++i) {
    if (offsets[i + 1] < offsets[i] || offsets[i + 1] > tokens) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s ends sequence %d at %d; it must end from %d, its start, to %d, the tokens of %s",
          field, i, offsets[i + 1], offsets[i], tokens, tensor));
    }
  }
  if (offsets.back() == tokens) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s ends at %d; it must end at %d, the tokens of %s", field, offsets.back(), tokens, tensor));
}

absl::Status SequenceBounds::Validate(const Heads& q, const Heads& k) const {
  if (!key_offsets.empty() && key_offsets.size() != seq_offsets.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("key_offsets has %d entries but seq_offsets has %d; they must match",
                        key_offsets.size(), seq_offsets.size()));
  }
  if (jagged()) {
    ABSL_RETURN_IF_ERROR(ValidateOffsets("seq_offsets", seq_offsets, "q", q.tokens));
    ABSL_RETURN_IF_ERROR(ValidateOffsets(key_offsets.empty() ? "seq_offsets" : "key_offsets",
                                         KeyOffsets(*this), "k", k.tokens));
  }
  if (!key_lengths.empty() && std::ssize(key_lengths) != Count(*this, q)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("key_lengths has %d entries; it must have %d, one for each sequence",
                        key_lengths.size(), Count(*this, q)));
  }
  for (int64_t i = 0; i < std::ssize(key_lengths); ++i) {
    const int64_t keys = Padded(*this, q, k, i).keys;
    if (key_lengths[i] < 0 || key_lengths[i] > keys) {
      return absl::InvalidArgumentError(
          absl::StrFormat("key_lengths gives sequence %d %d keys; it must be from 0 to %d", i,
                          key_lengths[i], keys));
    }
  }
  return absl::OkStatus();
}

absl::Status SequenceBounds::ExpectEqualLengths(const Heads& q, const Heads& k) const {
  // Batch entries are all alike, and an empty tensor may have any number of them.
  const int64_t distinct = jagged() ? Count(*this, q) : 1;
  for (int64_t i = 0; i < distinct; ++i) {
    const Sequence sequence = Padded(*this, q, k, i);
    if (sequence.queries != sequence.keys) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "sequence %d has %d queries and %d keys; causal must then be top_left or bottom_right", i,
          sequence.queries, sequence.keys));
    }
  }
  return absl::OkStatus();
}

std::vector<Sequence> SequenceBounds::List(const Heads& q, const Heads& k) const {
  if (!jagged() && key_lengths.empty()) return {};
  std::vector<Sequence> sequences(Count(*this, q));
  for (int64_t i = 0; i < std::ssize(sequences); ++i) {
    sequences[i] = Padded(*this, q, k, i);
    if (!key_lengths.empty()) sequences[i].keys = key_lengths[i];
  }
  return sequences;
}

}  // namespace ternd
