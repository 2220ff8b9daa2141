#pragma once

#include <cuda.h>

#include "absl/status/statusor.h"
#include "kernels/core/image_steps.h"
#include "kernels/cuda/conv/tiling.h"

// Describes an image of 16-bit values to TMA. A copy takes a chunk of each pixel's channels, and
// whatever lies outside the image arrives as zeros.
namespace ternd::cuda::conv {

// For copies of a patch. Coordinates are the byte in a pixel, x, y, z and the batch entry.
absl::StatusOr<CUtensorMap> MapPatches(const Image& image, TileShape tile);

// Of the image's axes, how many of the last MapUnfolded() keeps. Those before them are not
// convolved and count as part of the batch, since fewer axes have wider limits.
int UnfoldedAxes(const Convolution& convolution);

// Whether stride, padding and dilation are within those limits.
bool CanUnfold(const Convolution& convolution);

// For copies of what one tap sees of a tile of consecutive output pixels. Coordinates are the
// channel, the UnfoldedAxes() from the last, and the rest.
absl::StatusOr<CUtensorMap> MapUnfolded(const Image& image, const Convolution& convolution,
                                        TileShape tile);

}  // namespace ternd::cuda::conv
