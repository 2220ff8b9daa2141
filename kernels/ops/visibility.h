#pragma once

#include <cstdint>

#include "kernels/core/portable.h"
#include "kernels/core/steps.h"

// Which keys a query of an AttendStep sees, for every backend. Of its sequence's keys, it sees
// those below KeysInReach() that the mask allows, or in HSTU those of HstuKeys(). Queries and keys
// count from their sequence's first.
namespace ternd {

TERND_HOST_DEVICE constexpr int64_t SequenceCount(const AttendStep& step) {
  return step.sequences == nullptr ? step.q.batch : step.sequence_count;
}

TERND_HOST_DEVICE constexpr Sequence SequenceAt(const AttendStep& step, int64_t index) {
  if (step.sequences != nullptr) return step.sequences[index];
  return {index, index, 0, step.q.tokens, 0, step.k.tokens};
}

// How many consecutive heads of q share a head of k and v.
TERND_HOST_DEVICE constexpr int64_t GroupSize(const AttendStep& step) {
  return step.q.heads / step.k.heads;
}

// Whether a query may be denied a key of its own sequence.
TERND_HOST_DEVICE constexpr bool HidesKeys(const AttendStep& step) {
  return step.causal != Causal::kNone || step.mask.data != nullptr || step.hstu.enabled;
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

// The keys from `begin` up to `end`. Empty unless end > begin.
struct KeyRange {
  int64_t begin = 0, end = 0;
};

// The ranges may overlap.
struct HstuRanges {
  KeyRange earlier, own, later;
};

// A sequence is context, history, then targets, and its tokens have ranks: all the context shares
// the first, and all targets the last. A query sees itself, and the other ranks that are within its
// window and, if causal, lower. The context also sees everything but the targets.
TERND_HOST_DEVICE constexpr HstuRanges HstuKeys(const HstuMask& mask, const Sequence& sequence,
                                                int64_t query) {
  const int64_t position = sequence.keys - sequence.queries + query;
  const int64_t first_target = sequence.keys - sequence.targets;
  const int64_t shift = mask.contextual_seq_len > 0 ? mask.contextual_seq_len - 1 : 0;
  const int64_t last_rank = first_target - shift;
  auto first_of = [&](int64_t rank) -> int64_t {
    if (rank <= 0) return 0;
    return rank > last_rank ? sequence.keys : rank + shift;
  };

  const bool is_context = position < mask.contextual_seq_len;
  const int64_t capped = position < first_target ? position : first_target;
  const int64_t rank = is_context ? 0 : capped - shift;
  const bool in_tail =
      mask.min_full_attn_seq_len > 0 && rank >= last_rank - mask.min_full_attn_seq_len;
  const int64_t window = mask.max_attn_len == 0 || in_tail ? last_rank : mask.max_attn_len;
  return {.earlier = {first_of(rank - window), is_context ? first_target : first_of(rank)},
          .own = {position, position + 1},
          .later =
              mask.causal ? KeyRange{} : KeyRange{first_of(rank + 1), first_of(rank + window + 1)}};
}

}  // namespace ternd
