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
inline constexpr int kTileHeight = 32;
inline constexpr int kTilePixels = kTileWidth * kTileHeight;

inline constexpr int kMostPatchTaps = 3;
inline constexpr int kPatchWidth = kTileWidth + kMostPatchTaps - 1;
inline constexpr int kPatchHeight = kTileHeight + kMostPatchTaps - 1;
inline constexpr int kPatchPixels = kPatchWidth * kPatchHeight;

// The pixels that each part computes.
inline const Image& PartPixels(const ConvStep& step) {
  return step.convolution.upsample ? step.in : step.out;
}

// Patches load less, but waste the parts of them that overhang the image.
inline bool PrefersPatches(const ConvStep& step) {
  constexpr double kLeastShareInside = 0.7;
  const auto& [depth, height, width] = step.convolution.axes;
  auto fits = [](const ConvAxis& axis) {
    return axis.stride == 1 && axis.reach() == axis.kernel && axis.kernel <= kMostPatchTaps;
  };
  if (!fits(height) || !fits(width) || height.kernel * width.kernel == 1) return false;
  if (step.convolution.upsample || step.norm.weight != nullptr) return true;
  const Image& out = step.out;
  const int64_t covered = RoundUp(out.height(), kTileHeight) * RoundUp(out.width(), kTileWidth);
  return static_cast<double>(out.height() * out.width()) >=
         kLeastShareInside * static_cast<double>(covered);
}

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
  Tiling(const ConvStep& step, bool patches)
      : filter(step.convolution),
        patches(patches),
        height(static_cast<int>(PartPixels(step).height())),
        width(static_cast<int>(PartPixels(step).width())),
        rows(CeilDiv(height, kTileHeight)),
        columns(CeilDiv(width, kTileWidth)),
        bands(CeilDiv(filter.slabs, kTaskSlabs)) {
    const int64_t tiles = patches ? step.out.batch * step.out.size[0] * rows * columns
                                  : CeilDiv(step.out.pixels(), kTilePixels);
    tasks = static_cast<int>(tiles * filter.parts * bands);
  }

  // A tile's tasks run together, so its pixels are read from memory once. The last band may have
  // only one slab, so from wave to wave both blocks and warpgroups take turns at it.
  TERND_HOST_DEVICE Task At(int index, int blocks) const {
    const int jobs = filter.parts * bands, tile = index / jobs;
    const int job = (index + tile * jobs / blocks) % jobs;
    return {tile, job / bands, job % bands * kTaskSlabs + index / blocks % kTaskSlabs};
  }

  TERND_HOST_DEVICE Corner CornerOf(int tile) const {
    if (patches) {
      return {tile / columns / rows, tile / columns % rows * kTileHeight,
              tile % columns * kTileWidth};
    }
    const int line = tile * kTilePixels / width;
    return {line / height, line % height, tile * kTilePixels % width};
  }

  // How many times a task loads pixels.
  TERND_HOST_DEVICE int loads() const {
    return patches ? filter.depth * filter.chunks : filter.slab_blocks();
  }

  FilterLayout filter;
  bool patches;
  int height, width;  // Of a part's pixels.
  int rows, columns;  // Of patches in a plane.
  int bands, tasks;
};

}  // namespace ternd::cuda::conv
