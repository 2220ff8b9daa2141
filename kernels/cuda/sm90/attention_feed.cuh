#pragma once

#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/sm90/attention_memory.cuh"

// The warps that feed attention's math warps: one schedules, one loads, and two inspect values.
namespace ternd::cuda::sm90 {

// Stays one task ahead of the loader. Uneven tasks go to whichever block is free first.
template <class Format>
__device__ void ScheduleTasks(const AttentionParams<Format>& p, AttentionMemory& memory) {
  const AttentionPlan& plan = p.args.plan;
  const bool even = Format::kOnlyEven || plan.even;
  const unsigned workers = gridDim.x / plan.cluster;
  Handoff handoff(memory.schedule);
  handoff.AwaitEmpty();
  if (plan.many_runs != nullptr) AwaitEarlierKernels();
  unsigned index = blockIdx.x / plan.cluster;
  for (int slot = 0;; slot = NextTaskSlot(slot)) {
    ScheduledTask& next = memory.tasks[slot];
    const bool exists = index < plan.indices;
    if (Lane() == 0) {
      next.exists = exists;
      if (exists) next.task = plan.Task(index, blockIdx.x % plan.cluster);
      if (exists && even) next.tiles.TakeAll<Format::kKeys>(next.task);
    }
    __syncwarp();
    if (exists && !even) next.tiles.Find<Format::kKeys>(p.args, Format::kHstu, next.task);
    __syncwarp();
    if (Lane() == 0) handoff.MarkFull();
    if (!exists) return;

    handoff.AwaitEmpty();
    if (even) {
      index += workers;
    } else {
      AwaitEarlierKernels();
      // There is one claim for each task, and the last takes the counter back to 0.
      if (Lane() == 0) index = workers + atomicInc(p.queue.task_counter, plan.indices - 1);
      index = __shfl_sync(kAllLanes, index, 0);
    }
  }
}

// One thread, which fills the ring.
template <class Format>
class TileLoader {
 public:
  __device__ TileLoader(const AttentionParams<Format>& p, AttentionMemory& memory, Ring ring)
      : p_(p), memory_(memory), ring_(ring), schedule_(memory.schedule), queries_(memory.queries) {}

  __device__ __forceinline__ void Run() {
    for (int slot = 0;; slot = NextTaskSlot(slot)) {
      schedule_.AwaitFull();
      if (!memory_.tasks[slot].exists) break;
      Load(memory_.tasks[slot].task, memory_.tasks[slot].tiles);
    }
    queries_.AwaitEmpty();
    queries_.MarkFull();
    if (!even()) Barrier::arrive(Inspect(Inspections::kEnd));
  }

 private:
  __device__ bool even() const { return Format::kOnlyEven || p_.args.plan.even; }

  // Values lag one tile behind keys, as they are used.
  __device__ __forceinline__ void Load(const AttentionTask& task, const TaskTiles& tiles) {
    int number = tiles.begin();
    auto find = [&](KeyTile& tile) {
      return tiles.Next<Format::kKeys>(p_.args, even(), task, number, tile);
    };
    KeyTile next;
    // A task that sees no key gets a tile beyond the end, so that it too has a result.
    if (!find(next)) next = {RoundUp<int>(task.sequence.keys, Format::kKeys), true, nullptr};
    LoadKeys(task, next);
    LoadQueries(task);
    schedule_.MarkEmpty();
#pragma unroll 1
    for (bool more = true; more;) {
      const KeyTile tile = next;
      more = find(next);
      if (more) LoadKeys(task, next);
      LoadValues(task, tile, !more);
    }
  }

  __device__ void LoadQueries(const AttentionTask& task) {
    const AttentionPlan& plan = p_.args.plan;
    constexpr int kPanels = kQueryBytes<Format> / kQueryPanelBytes;
    const int bytes = plan.tile_queries * plan.packed_heads * kPanels * kTileRowBytes;
    const Destination to = queries_.Fill(memory_.tiles, bytes);
    const int token = task.sequence.first_query + task.query_tile * plan.tile_queries;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      (to + panel * kQueryPanelBytes)
          .Load(p_.queries, panel * kTileRowBytes, task.head_pack * plan.packed_heads, token,
                static_cast<int>(task.sequence.batch_entry));
    }
  }

  __device__ void LoadKeys(const AttentionTask& task, const KeyTile& tile) {
    StageNote& note = memory_.notes[ring_.next_stage()];
    const Destination to = ring_.Claim();
    note.tile = tile;
    note.ends_task = false;
    p_.source.LoadKeys(task, tile.first_key, p_.args.plan.cluster, to);
  }

  __device__ void LoadValues(const AttentionTask& task, const KeyTile& tile, bool last) {
    const int stage = ring_.next_stage();
    Destination to = ring_.Claim();
    memory_.notes[stage].ends_task = last;
#pragma unroll
    for (uint32_t& bits : memory_.notes[stage].spoiled) bits = 0;
    // When every key is seen, a partial tile ends with the tensor, and TMA pads it with zeros.
    if (tile.partial && !even()) to.arrived = Inspect(stage);
    p_.source.LoadValues(task, tile.first_key, p_.args.plan.cluster, to);
  }

  __device__ uint64_t* Inspect(int stage) {
    const unsigned place = inspected_++ % Ring::kMaxStages;
    memory_.inspections.stages[place] = stage;
    return &memory_.inspections.arrived[place];
  }

  const AttentionParams<Format>& p_;
  AttentionMemory& memory_;
  Ring ring_;
  Handoff schedule_, queries_;
  unsigned inspected_ = 0;
};

// A hidden value has a weight of zero, but zero times NaN is NaN. So in a tile that hides any,
// those that are not finite become zero, and are noted for the rows that do see them.
template <class Format>
__device__ void InspectValues(AttentionMemory& memory, const Ring& ring) {
  using Half = typename Format::Half;
  constexpr int kThreads = Inspections::kWarps * kWarp;
  constexpr int kOctets = Format::kKeys * Format::kChannels / Octet::kSize;
  constexpr int kOctetsPerRow = kTileRowBytes / sizeof(uint4);
  static_assert(kOctets % kThreads == 0);
  const int thread = threadIdx.x % kThreads;
  for (unsigned count = 0;; ++count) {
    const unsigned place = count % Ring::kMaxStages;
    Barrier::wait(&memory.inspections.arrived[place], count / Ring::kMaxStages % 2);
    const int stage = memory.inspections.stages[place];
    if (stage == Inspections::kEnd) return;
    auto* octets = reinterpret_cast<uint4*>(ring.Buffer(stage));
    FiniteCheck<Half> whole;
#pragma unroll 4
    for (int i = 0; i < kOctets; i += kThreads) whole.Add(octets[i + thread]);
    if (!whole.Passed()) {
#pragma unroll 1
      for (int i = thread; i < kOctets; i += kThreads) {
        if (FiniteCheck<Half>().Add(octets[i]).Passed()) continue;
        octets[i] = {};
        const int key = i / kOctetsPerRow % Format::kKeys;
        atomicOr(&memory.notes[stage].spoiled[QuadLaneOfKey(key)], 1U << BitOfKey(key));
      }
      cutlass::arch::fence_view_async_shared();
    }
    cutlass::arch::NamedBarrier::sync(kThreads, kInspectionBarrier);
    if (thread == 0) ring.MarkFull(stage);
  }
}

}  // namespace ternd::cuda::sm90
