#pragma once

#include "kernels/cuda/attention/visible_keys.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"

// What the warps of an attention block pass to each other.
namespace ternd::cuda::sm90 {

// Heads lie in shared memory as panels of 64 channels.
inline constexpr int kQueryPanelBytes = kTaskRows * kTileRowBytes;

template <class Format>
inline constexpr int kQueryBytes = kTaskRows * Format::kDim * 2;

// Named barriers. The first few are each math warpgroup's own.
inline constexpr int kInspectionBarrier = kMathGroups;
inline constexpr int kTurnBarriers = kInspectionBarrier + 1;

template <class Format>
struct AttentionParams {
  CUtensorMap queries;
  typename Format::Source source;
  AttentionArgs args;
  Queue queue;
};

struct ScheduledTask {
  bool exists;  // If not, the block's work is done.
  AttentionTask task;
  TaskTiles tiles;
};

// Says what a stage of the ring holds.
struct StageNote {
  KeyTile tile;
  bool ends_task;           // Set for the last values.
  uint32_t spoiled[kQuad];  // KeyBits of the values that were not finite, and are now zero.
};

// Stages of values that the inspecting warps see before the math warps do.
struct Inspections {
  static constexpr int kWarps = 2;
  static constexpr int kEnd = -1;

  uint64_t arrived[Ring::kMaxStages];
  int stages[Ring::kMaxStages];
};

struct AttentionMemory {
  static constexpr int kTileBytes = 224 * 1024;
  // The one being scheduled, the one being loaded, and the one before that. The queries' buffer
  // is free only when the math warps have started on that last one, so no older one is in use.
  static constexpr int kTasks = 3;

  std::byte tiles[kTileBytes];
  Ring::Barriers ring;
  Handoff::Barriers schedule, queries;
  Inspections inspections;
  StageNote notes[Ring::kMaxStages];
  ScheduledTask tasks[kTasks];

  __device__ void Init(int cluster) {
    ring.Init(cluster);
    schedule.Init(1, 1);
    queries.Init(1, kMathThreads);
    for (uint64_t& arrived : inspections.arrived) Barrier::init(&arrived, 1);
  }
};

__device__ inline int NextTaskSlot(int slot) {
  return slot + 1 == AttentionMemory::kTasks ? 0 : slot + 1;
}

}  // namespace ternd::cuda::sm90
