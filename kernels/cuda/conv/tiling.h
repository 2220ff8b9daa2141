#pragma once

#include <cstdint>

#include "kernels/core/image_steps.h"
#include "kernels/cuda/conv/filter.h"

// How the GEMM is cut into tasks. A task is two slabs of outputs by a tile of pixels, which reach
// shared memory in one of two ways:
// - As a patch. The tile is a rectangle, and is loaded with its border once for all the taps.
// - Unfolded. The tile is consecutive pixels, and TMA gathers what each tap sees of the image.
namespace ternd::cuda::conv {

inline constexpr int kTaskSlabs = 2;

// The tensor cores take pixels in rows of eight, which may lie any distance apart.
inline constexpr int kTileWidth = 8;
// A tile's height is one of these, whichever best fills the image and the last wave.
inline constexpr int kLeastTileHeight = 16, kMostTileHeight = 32, kTileHeightStep = 4;

inline constexpr int kPatchBorder = 2;
inline constexpr int kPatchWidth = kTileWidth + kPatchBorder;

struct TileShape {
  TERND_HOST_DEVICE constexpr int pixels() const { return height * kTileWidth; }
  TERND_HOST_DEVICE constexpr int loaded_pixels() const {
    return patches ? (height + kPatchBorder) * kPatchWidth : pixels();
  }

  bool patches = false;
  int height = kMostTileHeight;
};

TileShape ChooseTile(const ConvStep& step, int multiprocessors);

struct Task {
  // Of the part, for a math warpgroup. It may lie beyond the part's end.
  TERND_HOST_DEVICE int SlabFor(int group) const { return first_slab ^ group; }

  int tile, part;
  int first_slab;  // The first warpgroup's, which is either of the two.
};

// Of a tile's first pixel. Planes are counted across the batch.
struct Corner {
  int plane, y, x;
};

struct Tiling {
  Tiling(const ConvStep& step, TileShape shape);

  // A tile's tasks run together, so its pixels are read from memory once. The last band may have
  // only one slab, so from wave to wave both blocks and warpgroups take turns at it.
  TERND_HOST_DEVICE Task At(int index, int blocks) const {
    const int jobs = filter.parts * bands, tile = index / jobs;
    const int job = (index + tile * jobs / blocks) % jobs;
    return {tile, job / bands, job % bands * kTaskSlabs + index / blocks % kTaskSlabs};
  }

  TERND_HOST_DEVICE Corner CornerOf(int tile) const {
    if (shape.patches) {
      return {tile / columns / rows, tile / columns % rows * shape.height,
              tile % columns * kTileWidth};
    }
    const int line = tile * shape.pixels() / width;
    return {line / height, line % height, tile * shape.pixels() % width};
  }

  // How many times a task loads pixels.
  TERND_HOST_DEVICE int loads() const {
    return shape.patches ? filter.depth * filter.chunks : filter.slab_blocks();
  }

  FilterLayout filter;
  TileShape shape;
  int height, width;  // Of a part's pixels.
  int rows, columns;  // Of patches in a plane.
  int bands, tasks;
};

}  // namespace ternd::cuda::conv
