#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/cuda/attention/mask_tiles.h"
#include "kernels/cuda/attention/plan.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

// Kernels read rows that start on multiples of 16 bytes.
inline constexpr int kHeadDimMultiple = 8;

// What multiplies each query, key and value to give the true one, as [batch, heads, tokens].
// All or none.
struct TokenSteps {
  const float *q = nullptr, *k = nullptr, *v = nullptr;
};

// The results of split tasks, each as if its keys were all there are.
struct Partials {
  float* rows = nullptr;     // [plan.partials, plan.tile.channels]
  double* levels = nullptr;  // For each, the base-2 logarithm of the sum of its weights.
};

struct AttentionArgs {
  // q, k and v are F16 or BF16, each `dim` is a multiple of kHeadDimMultiple, and `scale` is not
  // negative. `plan` and `mask` stand in for its sequences and mask.
  AttendStep step;
  TokenSteps steps;
  AttentionPlan plan;
  MaskTiles mask;
  Partials partials;
  const std::byte* quantized_kv = nullptr;  // For an 8-bit kernel.
};

struct AttentionKernel {
  TileShape tile;
  absl::Status (*launch)(const AttentionArgs&, const Queue&);
};

// Joins the partial results into `step.out`.
absl::Status LaunchMerge(const AttentionArgs& args, const Queue& queue);

}  // namespace ternd::cuda
