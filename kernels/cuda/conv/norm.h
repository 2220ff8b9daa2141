#pragma once

#include <vector_types.h>

#include "absl/status/statusor.h"
#include "kernels/core/image_steps.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/runtime.h"

// The parts of a group norm that take no pass over the image.
namespace ternd::cuda::conv {

// A ChannelNorm, worked out for the stored values of an image.
struct Activation {
  const Affine* affines = nullptr;  // [channels]. If null, values pass unchanged.
  bool silu = false;
};

absl::StatusOr<Activation> ActivationOf(const ConvStep& step, Workspace& workspace,
                                        const Queue& queue);

// The sums of stored values and of their squares, with a row for each warpgroup that gathers them.
struct PartialTotals {
  float2* data = nullptr;      // [rows, channels]
  int rows = 0, channels = 0;  // The channels are padded.
};

// Writes the step's `out_moments`.
absl::Status LaunchMoments(const ConvStep& step, const PartialTotals& totals, const Queue& queue);

}  // namespace ternd::cuda::conv
