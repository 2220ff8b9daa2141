#pragma once

#include <cstdint>

#include "kernels/core/portable.h"
#include "kernels/core/steps.h"

// Which keys a query of an AttendStep sees, for every backend: those of its sequence that are below
// KeysInReach() and that MaskRow() allows. Queries and keys count from their sequence's first.
namespace ternd {

TERND_HOST_DEVICE constexpr int64_t SequenceCount(const AttendStep& step) {
  return step.sequences == nullptr ? step.q.batch : step.sequence_count;
}

TERND_HOST_DEVICE constexpr Sequence SequenceAt(const AttendStep& step, int64_t index) {
  if (step.sequences != nullptr) return step.sequences[index];
  return {index, 0, step.q.tokens, 0, step.k.tokens};
}

// How many consecutive heads of q share a head of k and v.
TERND_HOST_DEVICE constexpr int64_t GroupSize(const AttendStep& step) {
  return step.q.heads / step.k.heads;
}

// Whether a query may be denied a key of its own sequence.
TERND_HOST_DEVICE constexpr bool HidesKeys(const AttendStep& step) {
  return step.causal != Causal::kNone || step.mask.data != nullptr;
}

// It never falls from one query to the next, so a tile's last query has the longest reach.
TERND_HOST_DEVICE constexpr int64_t KeysInReach(Causal causal, const Sequence& sequence,
                                                int64_t query) {
  if (causal == Causal::kNone) return sequence.keys;
  const int64_t shift = causal == Causal::kBottomRight ? sequence.keys - sequence.queries : 0;
  const int64_t reach = query + shift + 1;
  if (reach < 0) return 0;
  return reach < sequence.keys ? reach : sequence.keys;
}

// A query's flag for each key, mask.key_stride apart.
TERND_HOST_DEVICE constexpr const uint8_t* MaskRow(const MaskView& mask, const Sequence& sequence,
                                                   int64_t head, int64_t query) {
  return mask.data + sequence.batch_entry * mask.batch_stride + head * mask.head_stride +
         query * mask.query_stride;
}

}  // namespace ternd
