#include "kernels/cpu/visible_tile.h"

#include <algorithm>
#include <bit>

#include "kernels/cpu/simd/strips.h"
#include "kernels/ops/visibility.h"

namespace ternd::cpu {
namespace {

// One strip's word of the set of all keys below `end`.
Word KeysBelow(int64_t end, int64_t strip) {
  const int64_t count = std::clamp<int64_t>(end - strip * kStripWidth, 0, kStripWidth);
  return static_cast<Word>((uint64_t{1} << count) - 1);
}

}  // namespace

VisibleTile::VisibleTile(const AttendStep& step, const Sequence& sequence, const Tile& tile) {
  auto reach = [&](int64_t query) {
    const int64_t keys = KeysInReach(step.causal, sequence, tile.first_query + query);
    return std::clamp<int64_t>(keys - tile.first_key, 0, tile.keys);
  };
  const MaskView& mask = step.mask;
  count_ = reach(tile.queries - 1);
  if (count_ == 0 || (mask.data == nullptr && reach(0) == count_)) return;

  for (int64_t query = 0; query < tile.queries; ++query) {
    Word* const set = sets_[query];
    const int64_t end = reach(query);
    std::fill_n(set, kBlockStrips, 0);
    const uint8_t* const flags = mask.data == nullptr
                                     ? nullptr
                                     : MaskRow(mask, sequence, tile.head, tile.first_query + query);
    if (flags != nullptr && mask.key_stride != 0) {
      FlagsToBits(flags + tile.first_key, end, set);
    } else if (flags == nullptr || *flags != 0) {
      for (int64_t strip = 0; strip * kStripWidth < end; ++strip)
        set[strip] = KeysBelow(end, strip);
    }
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
