#include "kernels/cpu/visible_tile.h"

#include <algorithm>
#include <bit>

#include "kernels/cpu/simd/strips.h"

namespace ternd::cpu {
namespace {

// One strip's word of the set of all keys below `end`.
Word KeysBelow(int64_t end, int64_t strip) {
  const int64_t count = std::clamp<int64_t>(end - strip * kStripWidth, 0, kStripWidth);
  return static_cast<Word>((uint64_t{1} << count) - 1);
}

// Adds to a set those keys of the range that are in the tile.
void AddRange(KeyRange range, const Tile& tile, Word* set) {
  const int64_t begin = std::max<int64_t>(range.begin - tile.first_key, 0);
  const int64_t end = std::min(range.end - tile.first_key, tile.keys);
  for (int64_t strip = begin / kStripWidth; strip * kStripWidth < end; ++strip) {
    set[strip] |= KeysBelow(end, strip) & ~KeysBelow(begin, strip);
  }
}

// Fills an empty set with the keys of the tile that one query of the sequence sees.
void FindKeys(const AttendStep& step, const Sequence& sequence, const Tile& tile, int64_t query,
              Word* set) {
  if (step.hstu.enabled) {
    const auto [earlier, own, later] = HstuKeys(step.hstu.mask, sequence, query);
    for (const KeyRange& range : {earlier, own, later}) AddRange(range, tile, set);
    return;
  }
  const int64_t reach = KeysInReach(step.causal, sequence, query);
  if (step.mask.data != nullptr) {
    const uint8_t* const flags = step.mask.At(sequence.index, tile.head, query, tile.first_key);
    if (step.mask.key_stride != 0) {
      FlagsToBits(flags, std::min(reach - tile.first_key, tile.keys), set);
      return;
    }
    if (*flags == 0) return;
  }
  AddRange({0, reach}, tile, set);
}

}  // namespace

KeyRange ReachOfQueries(const AttendStep& step, const Sequence& sequence, int64_t first,
                        int64_t count) {
  if (!step.hstu.enabled) return {0, KeysInReach(step.causal, sequence, first + count - 1)};
  KeyRange reach{sequence.keys, 0};
  for (int64_t query = first; query < first + count; ++query) {
    const auto [earlier, own, later] = HstuKeys(step.hstu.mask, sequence, query);
    reach = {std::min(reach.begin, earlier.begin),
             std::max({reach.end, earlier.end, own.end, later.end})};
  }
  return reach;
}

VisibleTile::VisibleTile(const AttendStep& step, const Sequence& sequence, const Tile& tile) {
  if (step.mask.data == nullptr && !step.hstu.enabled &&
      KeysInReach(step.causal, sequence, tile.first_query) >= tile.first_key + tile.keys) {
    count_ = tile.keys;
    return;
  }
  for (int64_t query = 0; query < tile.queries; ++query) {
    std::ranges::fill(sets_[query], 0);
    FindKeys(step, sequence, tile, tile.first_query + query, sets_[query]);
  }
  FindRun(tile.queries);
}

void VisibleTile::FindRun(int64_t queries) {
  Word by_any[kBlockStrips] = {};
  Word by_all[kBlockStrips];
  std::ranges::fill(by_all, ~Word{0});
  for (int64_t query = 0; query < queries; ++query) {
    for (int64_t strip = 0; strip < kBlockStrips; ++strip) {
      by_any[strip] |= sets_[query][strip];
      by_all[strip] &= sets_[query][strip];
    }
  }
  int64_t end = 0;
  for (int64_t strip = 0; strip < kBlockStrips; ++strip) {
    if (by_any[strip] == 0) continue;
    if (end == 0) first_ = strip * kStripWidth;
    end = strip * kStripWidth + std::bit_width(by_any[strip]);
  }
  count_ = end - first_;
  for (int64_t strip = first_ / kStripWidth; strip * kStripWidth < end; ++strip) {
    whole_ = whole_ && by_all[strip] == KeysBelow(end, strip);
  }
}

Word VisibleTile::Seen(int64_t query, int64_t strip) const {
  return whole_ ? KeysBelow(first_ + count_, strip) : sets_[query][strip];
}

}  // namespace ternd::cpu
