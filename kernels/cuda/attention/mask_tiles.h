#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/core/steps.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/attention/plan.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

// A boolean mask, cut into the tiles of a plan. Axes that broadcast are not expanded.
struct MaskTiles {
  static constexpr int kMaxKeys = 128;
  enum Summary : uint8_t { kShowsSome = 1, kHidesSome = 2 };

  // The number of a task's first tile. Those for later keys follow at `key_stride`.
  TERND_HOST_DEVICE int64_t First(const AttentionTask& task) const {
    return task.sequence.index * sequence_stride + task.head_pack * head_stride +
           task.query_tile * query_stride;
  }

  uint8_t* summaries = nullptr;  // One for each tile. Null if there is no mask.
  uint32_t* bits = nullptr;      // [tiles, rows, 4]: the KeyBits of each lane of a quad.
  int rows = 0;                  // The last stands for any later ones.
  int64_t sequence_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
};

// Queues the cutting of `step.mask`, for tiles of at most MaskTiles::kMaxKeys.
absl::StatusOr<MaskTiles> CutMask(const AttendStep& step, const AttentionPlan& plan,
                                  Workspace& workspace, const Queue& queue);

}  // namespace ternd::cuda
