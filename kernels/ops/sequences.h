#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/core/steps.h"
#include "kernels/core/views.h"

namespace ternd {

// Returns InvalidArgument, naming the sequence, unless the offsets, of which there is at least one,
// rise from 0 to the `tokens` of `tensor`.
absl::Status ValidateOffsets(std::string_view field, absl::Span<const int64_t> offsets,
                             std::string_view tensor, int64_t tokens);

// Where the sequences of a batch begin and end, as the caller gave it. Each list may be empty.
struct SequenceBounds {
  // Sequence i of a jagged batch has the queries from seq_offsets[i] up to seq_offsets[i + 1].
  std::vector<int64_t> seq_offsets;
  std::vector<int64_t> key_offsets;  // The same for its keys, where they differ.
  std::vector<int64_t> key_lengths;  // How many of each sequence's keys are not padding.

  bool jagged() const { return !seq_offsets.empty(); }

  // Returns InvalidArgument, naming the sequence, unless the bounds fit these queries and keys.
  absl::Status Validate(const Heads& q, const Heads& k) const;

  // The same unless each sequence of valid bounds has as many keys as queries, padding included.
  absl::Status ExpectEqualLengths(const Heads& q, const Heads& k) const;

  // AttendStep::sequences, for valid bounds.
  std::vector<Sequence> List(const Heads& q, const Heads& k) const;
};

}  // namespace ternd
