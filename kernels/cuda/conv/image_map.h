#pragma once

#include <cuda.h>

#include "absl/status/statusor.h"
#include "kernels/core/image_steps.h"

// Describes an image of 16-bit values to TMA. A copy takes a chunk of each pixel's channels, and
// whatever lies outside the image arrives as zeros. Coordinates start with the channel.
namespace ternd::cuda::conv {

// For copies of a patch. The other coordinates are x, y, z and the batch entry.
absl::StatusOr<CUtensorMap> MapPatches(const Image& image);

// Of the image's axes, how many of the last MapUnfolded() keeps. Those before them are not
// convolved and count as part of the batch, since fewer axes have wider limits.
int UnfoldedAxes(const Convolution& convolution);

// Whether stride, padding and dilation are within those limits.
bool CanUnfold(const Convolution& convolution);

// For copies of what one tap sees of a tile of consecutive output pixels.
absl::StatusOr<CUtensorMap> MapUnfolded(const Image& image, const Convolution& convolution);

}  // namespace ternd::cuda::conv
