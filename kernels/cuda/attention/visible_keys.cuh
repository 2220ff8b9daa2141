#pragma once

#include <climits>

#include "kernels/cuda/attention/args.h"
#include "kernels/cuda/attention/key_bits.cuh"
#include "kernels/ops/visibility.h"

// Which tiles of keys a task needs, and which keys of a tile a row sees.
namespace ternd::cuda {

// Calls `use(index, begin, end)` with each range of keys that a query sees, before any boolean
// mask.
inline constexpr int kMaxKeyRanges = 3;
template <class Use>
__device__ void ForEachKeyRange(const AttendStep& step, bool hstu, const Sequence& sequence,
                                int query, Use use) {
  if (!hstu) return use(0, 0, KeysInReach<int>(step.causal, sequence, query));
  const HstuRanges<int> ranges = HstuKeys<int>(step.hstu.mask, sequence, query);
  use(0, ranges.earlier.begin, ranges.earlier.end);
  use(1, ranges.own.begin, ranges.own.end);
  if (!step.hstu.mask.causal) use(2, ranges.later.begin, ranges.later.end);
}

struct KeyTile {
  int first_key;              // In the sequence.
  bool partial;               // Whether some row may not see all of it.
  const uint32_t* mask_bits;  // Its MaskTiles::bits, if the mask hides any of it.
};

// The tiles that any row of a task sees.
class TaskTiles {
 public:
  // A whole warp calls it, and one lane of that writes the result.
  template <int kKeys>
  __device__ void Find(const AttentionArgs& args, bool hstu, const AttentionTask& task) {
    Range some[kMaxKeyRanges], all[kMaxKeyRanges];
#pragma unroll
    for (int i = 0; i < kMaxKeyRanges; ++i) some[i] = {INT_MAX, 0}, all[i] = {0, INT_MAX};
    const int first_query = task.query_tile * args.plan.tile_queries;
    const int end_query =
        min(first_query + args.plan.tile_queries, static_cast<int>(task.sequence.queries));
#pragma unroll 1
    for (int query = first_query + Lane(); query < end_query; query += kWarp) {
      ForEachKeyRange(args.step, hstu, task.sequence, query, [&](int i, int begin, int end) {
        if (begin < end) some[i] = {min(some[i].begin, begin), max(some[i].end, end)};
        all[i] = {max(all[i].begin, begin), min(all[i].end, end)};
      });
    }
    Range span = {INT_MAX, 0};
#pragma unroll
    for (int i = 0; i < kMaxKeyRanges; ++i) {
      const bool used = all[i].end < INT_MAX;
      const Range seen = {Least(some[i].begin), Most(some[i].end)};
      const Range shared = {Most(all[i].begin), Uniform(used) ? Least(all[i].end) : 0};
      span = {min(span.begin, seen.begin), max(span.end, seen.end)};
      if (Lane() == 0) seen_by_some_[i] = seen, seen_by_all_[i] = shared;
    }
    if (Lane() == 0) TakePart<kKeys>(span, task);
  }

  // The same where every query sees every key, for one thread.
  template <int kKeys>
  __device__ void TakeAll(const AttentionTask& task) {
    TakePart<kKeys>({0, static_cast<int>(task.sequence.keys)}, task);
  }

  __device__ int begin() const { return begin_; }

  // Finds the first from tile `number` on, and moves `number` past it.
  template <int kKeys>
  __device__ bool Next(const AttentionArgs& args, bool even, const AttentionTask& task, int& number,
                       KeyTile& tile) const {
#pragma unroll 1
    while (number < end_) {
      const int first = number++ * kKeys, end = first + kKeys;
      tile = {first, end > task.sequence.keys, nullptr};
      if (even) return true;
      bool seen = false, whole = false;
#pragma unroll
      for (int i = 0; i < kMaxKeyRanges; ++i) {
        seen |= first < seen_by_some_[i].end && end > seen_by_some_[i].begin;
        whole |= first >= seen_by_all_[i].begin && end <= seen_by_all_[i].end;
      }
      tile.partial = !whole;
      if (seen && ApplyMask(args.mask, task, number - 1, tile)) return true;
    }
    return false;
  }

 private:
  struct Range {
    int begin, end;
  };

  __device__ static int Least(int x) { return __reduce_min_sync(kAllLanes, x); }
  __device__ static int Most(int x) { return __reduce_max_sync(kAllLanes, x); }

  template <int kKeys>
  __device__ void TakePart(Range keys, const AttentionTask& task) {
    const int first = keys.begin / kKeys;
    const unsigned count = max(CeilDiv(keys.end, kKeys) - first, 0);
    begin_ = first + count * task.part / task.parts;
    end_ = first + count * (task.part + 1) / task.parts;
  }

  // Returns false if the mask hides the whole tile.
  __device__ static bool ApplyMask(const MaskTiles& mask, const AttentionTask& task, int number,
                                   KeyTile& tile) {
    if (mask.summaries == nullptr) return true;
    const int64_t index = mask.First(task) + number * mask.key_stride;
    const uint8_t summary = mask.summaries[index];
    if ((summary & MaskTiles::kHidesSome) != 0) {
      tile = {tile.first_key, true, mask.bits + index * mask.rows * kQuad};
    }
    return (summary & MaskTiles::kShowsSome) != 0;
  }

  Range seen_by_some_[kMaxKeyRanges], seen_by_all_[kMaxKeyRanges];
  int begin_, end_;
};

// What a lane's two rows see of a tile.
template <int kKeys>
struct VisibleKeys {
  // `first_row` and the eighth after it are the lane's.
  __device__ VisibleKeys(const AttentionArgs& args, bool hstu, const AttentionTask& task,
                         int first_row, const KeyTile& tile)
      : first_key(tile.first_key), partial(Uniform(tile.partial)) {
    if (!partial) return;
    if (!hstu && args.plan.even) {
      bits[0] = bits[1] = BitsBefore<kKeys>(static_cast<int>(task.sequence.keys) - first_key);
      return;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = args.plan.Row(task, first_row + 8 * row).query;
      bits[row] = 0;
      ForEachKeyRange(args.step, hstu, task.sequence, query, [&](int, int begin, int end) {
        bits[row] |= BitsBefore<kKeys>(end - first_key) & ~BitsBefore<kKeys>(begin - first_key);
      });
      if (hstu || tile.mask_bits == nullptr) continue;
      bits[row] &=
          tile.mask_bits[min(first_row + 8 * row, args.mask.rows - 1) * kQuad + Lane() % kQuad];
    }
  }

  // Of element `i` of a product's sums.
  __device__ bool Shows(int i) const { return (bits[RowOf(i)] >> BitOf(i) & 1) != 0; }

  __device__ void Hide(float (&scores)[kKeys / 2], float hidden) const {
    if (!partial) return;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = Shows(i) ? scores[i] : hidden;
  }

  int first_key;
  bool partial;
  KeyBits<kKeys> bits[2] = {~KeyBits<kKeys>{}, ~KeyBits<kKeys>{}};
};

}  // namespace ternd::cuda
