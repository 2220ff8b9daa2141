#pragma once

#include "absl/status/status.h"
#include "kernels/core/image_steps.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/conv/norm.h"
#include "kernels/cuda/conv/tiling.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda::conv {

struct GemmArgs {
  // Its filter has the type of `in`, whose groups have ReadableChannels().
  ConvStep step;
  Activation activation;  // In place of the step's norm. Needs F16 and patches.
  TileShape tile;
  float factor = 1;                   // From sums to stored values, as ConvStep::SumFactor().
  const float* image_step = nullptr;  // If set, one more factor.
};

// A convolution as a product of outputs by pixels, on the tensor cores.
absl::Status LaunchGemm(const GemmArgs& args, Workspace& workspace, const Queue& queue);

}  // namespace ternd::cuda::conv
