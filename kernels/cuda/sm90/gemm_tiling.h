#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/portable.h"
#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/cuda/weights.h"

namespace ternd::cuda::sm90 {

// A block's tile is two slabs of weight rows by 16 to 256 tokens.
inline constexpr int kTileSlabs = 2;
inline constexpr int kTileRows = kTileSlabs * kSlabRows;
inline constexpr int kTokenUnit = 16;
inline constexpr int kMaxTileUnits = 16;

struct GemmTile {
  int slabs[kTileSlabs];  // They may lie beyond the weight's end.
  int first_token;
  int units;  // Of kTokenUnit tokens; the last may be partly beyond the end.
};

// Cuts x W^T into tasks. A task is one tile for each block of a cluster, all on the same tokens.
class GemmTiling {
 public:
  // The last `2 * gated_rows` of the weight are gate rows and then value rows. A tile takes a slab
  // of each, so that its epilogue has both.
  GemmTiling(const WeightView& weight, int gated_rows, int64_t tokens, int64_t token_bytes,
             int clusters)
      : gated_slabs_(gated_rows / kSlabRows),
        plain_slabs_(weight.slabs() - 2 * gated_slabs_),
        row_tasks_(CeilDiv(weight.slabs(), kTileSlabs * kCluster)) {
    const int units = static_cast<int>(CeilDiv(tokens, kTokenUnit));
    columns_ = ChooseColumns(units, clusters);
    narrow_units_ = units / columns_;
    wide_columns_ = units % columns_;
    const int64_t bands = std::min<int64_t>(CeilDiv(tokens * token_bytes, kBandBytes), columns_);
    band_columns_ = static_cast<int>(CeilDiv<int64_t>(columns_, bands));
  }

  TERND_HOST_DEVICE int tasks() const { return row_tasks_ * columns_; }
  TERND_HOST_DEVICE int widest_tokens() const {
    return (narrow_units_ + (wide_columns_ > 0 ? 1 : 0)) * kTokenUnit;
  }

  // Tasks go through the weight once for each band of tokens, which meanwhile stays in L2.
  TERND_HOST_DEVICE GemmTile Tile(int task, int rank) const {
    const int first_column = task / (band_columns_ * row_tasks_) * band_columns_;
    const int in_band = task - first_column * row_tasks_;
    const int band_columns = std::min(band_columns_, columns_ - first_column);
    const int column = first_column + in_band % band_columns;
    const int slab = (in_band / band_columns * kCluster + rank) * kTileSlabs;

    GemmTile tile{{slab, slab + 1},
                  (column * narrow_units_ + std::min(column, wide_columns_)) * kTokenUnit,
                  narrow_units_ + (column < wide_columns_ ? 1 : 0)};
    const int gated = (slab - plain_slabs_) / kTileSlabs;
    if (slab >= plain_slabs_ && gated < gated_slabs_) {
      tile.slabs[0] = plain_slabs_ + gated;
      tile.slabs[1] = plain_slabs_ + gated + gated_slabs_;
    }
    return tile;
  }

 private:
  // It must fit half of L2, since each half keeps its own copy of what its multiprocessors read.
  static constexpr int64_t kBandBytes = int64_t{16} << 20;

  // Into how many columns of tiles to cut the tokens. Wide tiles are the most efficient, but
  // slightly narrower ones often fill the last wave.
  int ChooseColumns(int units, int clusters) const {
    // What a tile costs beyond its width, for loading and expanding its weights.
    constexpr double kOverheadUnits = 2;
    auto cost = [&](int columns) {
      const double width = (static_cast<double>(units) / columns + CeilDiv(units, columns)) / 2;
      return static_cast<double>(CeilDiv(int64_t{row_tasks_} * columns, clusters)) *
             (width + kOverheadUnits);
    };
    const int fewest = CeilDiv(units, kMaxTileUnits);
    int best = fewest;
    for (int columns = fewest + 1; columns <= std::min(units, fewest + clusters); ++columns) {
      if (cost(columns) < cost(best)) best = columns;
    }
    return best;
  }

  int gated_slabs_, plain_slabs_;
  int row_tasks_;
  int columns_, band_columns_;
  int narrow_units_, wide_columns_;  // The first `wide_columns_` are one unit wider.
};

}  // namespace ternd::cuda::sm90
