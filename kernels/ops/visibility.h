#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/core/portable.h"
#include "kernels/core/steps.h"

// Which keys a query of an AttendStep sees, for every backend. Of its sequence's keys, it sees
// those below KeysInReach() that the mask allows, or in HSTU those of HstuKeys(). Queries and keys
// count from their sequence's first, in an `Index` that holds twice any length in the step.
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

// Whether each query sees all the keys of its batch entry.
TERND_HOST_DEVICE constexpr bool SeesEveryKey(const AttendStep& step) {
  return !HidesKeys(step) && step.sequences == nullptr;
}

// It never falls from one query to the next, so a tile's last query has the longest reach.
template <class Index = int64_t>
TERND_HOST_DEVICE constexpr Index KeysInReach(Causal causal, const Sequence& sequence,
                                              std::type_identity_t<Index> query) {
  const auto queries = static_cast<Index>(sequence.queries),
             keys = static_cast<Index>(sequence.keys);
  if (causal == Causal::kNone) return keys;
  const Index reach = query + (causal == Causal::kBottomRight ? keys - queries : 0) + 1;
  if (reach < 0) return 0;
  return reach < keys ? reach : keys;
}

// The keys from `begin` up to `end`. Empty unless end > begin.
template <class Index>
struct KeyRangeOf {
  Index begin = 0, end = 0;
};
using KeyRange = KeyRangeOf<int64_t>;

// The ranges may overlap.
template <class Index>
struct HstuRanges {
  KeyRangeOf<Index> earlier, own, later;
};

// A sequence is context, history, then targets, and its tokens have ranks: all the context shares
// the first, and all targets the last. A query sees itself, and the other ranks that are within its
// window and, if causal, lower. The context also sees everything but the targets.
template <class Index = int64_t>
TERND_HOST_DEVICE constexpr HstuRanges<Index> HstuKeys(const HstuMask& mask,
                                                       const Sequence& sequence,
                                                       std::type_identity_t<Index> query) {
  const auto keys = static_cast<Index>(sequence.keys);
  const auto context = static_cast<Index>(mask.contextual_seq_len);
  const auto most_window = static_cast<Index>(mask.max_attn_len);
  const auto tail = static_cast<Index>(mask.min_full_attn_seq_len);
  const Index position = keys - static_cast<Index>(sequence.queries) + query;
  const Index first_target = keys - static_cast<Index>(sequence.targets);
  const Index shift = context > 0 ? context - 1 : 0;
  const Index last_rank = first_target - shift;
  auto first_of = [&](Index rank) -> Index {
    if (rank <= 0) return 0;
    return rank > last_rank ? keys : rank + shift;
  };

  const bool is_context = position < context;
  const Index capped = position < first_target ? position : first_target;
  const Index rank = is_context ? 0 : capped - shift;
  const bool in_tail = tail > 0 && rank >= last_rank - tail;
  const Index window = most_window == 0 || in_tail ? last_rank : most_window;
  return {.earlier = {first_of(rank - window), is_context ? first_target : first_of(rank)},
          .own = {position, position + 1},
          .later = mask.causal
                       ? KeyRangeOf<Index>{}
                       : KeyRangeOf<Index>{first_of(rank + 1), first_of(rank + window + 1)}};
}

}  // namespace ternd
