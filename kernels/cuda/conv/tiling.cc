#include "kernels/cuda/conv/tiling.h"

#include <limits>

namespace ternd::cuda::conv {
namespace {

// The pixels that each part computes.
const Image& PartPixels(const ConvStep& step) {
  return step.convolution.upsample ? step.in : step.out;
}

int64_t CountTiles(const ConvStep& step, TileShape shape) {
  const Image& part = PartPixels(step);
  if (!shape.patches) return CeilDiv(part.pixels(), shape.pixels());
  return part.batch * part.size[0] * CeilDiv(part.height(), shape.height) *
         CeilDiv(part.width(), kTileWidth);
}

bool FitsPatches(const Convolution& convolution) {
  const auto& [depth, height, width] = convolution.axes;
  auto fits = [](const ConvAxis& axis) {
    return axis.stride == 1 && axis.reach() == axis.kernel && axis.kernel <= kPatchBorder + 1;
  };
  return fits(height) && fits(width) && height.kernel * width.kernel > 1;
}

}  // namespace

TileShape ChooseTile(const ConvStep& step, int multiprocessors) {
  // What a tile costs beyond its height, for reading the filter.
  constexpr int kOverheadRows = 6;
  // Unfolded tiles overhang only the image's end, but load each pixel again for each tap (H200).
  constexpr double kUnfoldedCost = 1.15;

  const FilterLayout filter(step.convolution);
  const int64_t jobs = int64_t{filter.parts} * CeilDiv(filter.slabs, kTaskSlabs);
  TileShape best;
  double best_cost = std::numeric_limits<double>::infinity();
  auto consider = [&](bool patches) {
    for (int height = kMostTileHeight; height >= kLeastTileHeight; height -= kTileHeightStep) {
      const TileShape shape{patches, height};
      const int64_t waves = CeilDiv(jobs * CountTiles(step, shape), multiprocessors);
      const double cost =
          static_cast<double>(waves * (height + kOverheadRows)) * (patches ? 1 : kUnfoldedCost);
      if (cost >= best_cost) continue;
      best = shape;
      best_cost = cost;
    }
  };
  // Only patches can be upsampled, or normalised without a copy.
  const bool fits = FitsPatches(step.convolution);
  if (fits) consider(true);
  if (!fits || (!step.convolution.upsample && step.norm.weight == nullptr)) consider(false);
  return best;
}

Tiling::Tiling(const ConvStep& step, TileShape shape)
    : filter(step.convolution),
      shape(shape),
      height(static_cast<int>(PartPixels(step).height())),
      width(static_cast<int>(PartPixels(step).width())),
      rows(CeilDiv(height, shape.height)),
      columns(CeilDiv(width, kTileWidth)),
      bands(CeilDiv(filter.slabs, kTaskSlabs)),
      tasks(static_cast<int>(CountTiles(step, shape) * filter.parts * bands)) {}

}  // namespace ternd::cuda::conv
