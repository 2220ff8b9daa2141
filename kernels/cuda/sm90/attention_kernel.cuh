#pragma once

#include "kernels/cuda/attention/result.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/attention_feed.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

// The main loop of all attention. `Format` holds a warpgroup's registers and says how tiles are
// stored, multiplied and weighed; attention_16bit.cuh is the plainer of the two.
namespace ternd::cuda::sm90 {

inline constexpr int kGroupRows = kTaskRows / kMathGroups;

// A math warpgroup's work on its half of each task.
template <class Format>
class MathGroup {
 public:
  __device__ MathGroup(const AttentionParams<Format>& p, AttentionMemory& memory, Ring ring,
                       int group)
      : p_(p), memory_(memory), ring_(ring), queries_(memory.queries), group_(group) {}

  __device__ __forceinline__ void Run() {
    if (Format::kTakesTurns && group_ == 1) GiveTurn(0);
    for (int slot = 0;; slot = NextTaskSlot(slot)) {
      queries_.AwaitFull();
      const ScheduledTask& next = memory_.tasks[slot];
      if (!Uniform(next.exists)) break;
      takes_turns_ = Format::kTakesTurns && Uniform(next.task.rows > kGroupRows);
      if (Uniform(next.task.rows > group_ * kGroupRows)) {
        Attend({p_.args, next.task, static_cast<int>(threadIdx.x / kWarp * 16 + Lane() / kQuad)});
      } else {
        Skip();
      }
    }
    if (Format::kTakesTurns && group_ == 0) AwaitTurn(0);
  }

 private:
  using Visible = VisibleKeys<Format::kKeys>;

  struct Stage {
    const std::byte* data;
    const StageNote* note;
  };

  __device__ Stage Take() {
    const StageNote* note = &memory_.notes[ring_.next_stage()];
    return {ring_.Take(), note};
  }

  __device__ static void AwaitTurn(int group) {
    cutlass::arch::NamedBarrier::sync(kMathThreads, kTurnBarriers + group);
  }
  __device__ static void GiveTurn(int group) {
    cutlass::arch::NamedBarrier::arrive(kMathThreads, kTurnBarriers + group);
  }

  // The tensor cores work for one warpgroup while the other weighs its scores.
  __device__ __forceinline__ void Attend(const LaneRows& rows) {
    Format math(rows, memory_.tiles + group_ * kGroupRows * kTileRowBytes);
    if constexpr (Format::kCopiesQueries) queries_.MarkEmpty();
    auto look_at = [&](const Stage& keys) {
      return Visible(rows.args, Format::kHstu, rows.task, rows.first, keys.note->tile);
    };
    uint32_t spoiled[2] = {};
    auto start_values = [&](const Stage& values, const Visible& visible) {
      math.StartValues(values.data);
      if constexpr (Format::kOnlyEven) return;
      const uint32_t bits = values.note->spoiled[Lane() % kQuad];
      spoiled[0] |= bits & visible.bits[0];
      spoiled[1] |= bits & visible.bits[1];
    };

    // The next stage of the ring: keys, until only the last values are left.
    Stage next = Take();
    math.Expect(next.note->tile);
    math.StartScores(next.data);
    Visible visible = look_at(next);
    AwaitBatches<0>();
    ring_.Release();
    next = Take();
    math.template Weigh</*kFirst=*/true>(visible);

#pragma unroll 1
    while (!Uniform(next.note->ends_task)) {
      math.Expect(next.note->tile);
      if (takes_turns_) AwaitTurn(group_);
      math.StartScores(next.data);
      start_values(Take(), visible);
      if (takes_turns_) GiveTurn(1 - group_);
      visible = look_at(next);
      AwaitBatches<0>();
      ring_.Release();
      ring_.Release();
      next = Take();
      math.template Weigh</*kFirst=*/false>(visible);
    }

    if constexpr (!Format::kCopiesQueries) queries_.MarkEmpty();
    start_values(next, visible);
    AwaitBatches<0>();
    ring_.Release();
    float multipliers[2];
    math.Finish(multipliers);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool sees_spoiled = ReduceLanes<kQuad>(spoiled[row], std::bit_or()) != 0;
      Store(rows, math, row, sees_spoiled ? NAN : multipliers[row]);
    }
  }

  __device__ __forceinline__ void Store(const LaneRows& rows, const Format& math, int row,
                                        float multiplier) const {
    const AttentionArgs& args = p_.args;
    const AttentionTask& task = rows.task;
    const int number = rows.first + 8 * row;
    const bool exists = number < task.rows;
    float results[Format::kChannels / kQuad];
#pragma unroll
    for (int i = 0; i < std::size(results); ++i) {
      results[i] = math.sums[i / 2 * 4 + 2 * row + i % 2] * (exists ? multiplier : 0);
    }
    const int channels = exists ? static_cast<int>(args.step.out.dim) - task.first_channel : 0;
    const bool split = Uniform(task.parts > 1);
    const int64_t partial = task.first_partial + number * task.parts + task.part;
    if (split && exists && Lane() % kQuad == 0) args.partials.levels[partial] = math.Level(row);
    WithType(split ? DType::kF32 : args.step.out.dtype, [&]<class T>(T) {
      T* to = ResultRow<T>(args, task, number);
      if constexpr (std::is_same_v<T, float>) {
        if (split) to = args.partials.rows + partial * Format::kChannels;
      }
      StoreQuadRow(to, channels, results, p_.queue.f16_overflow);
    });
  }

  // For a task that has no rows for this warpgroup.
  __device__ void Skip() {
    queries_.MarkEmpty();
    for (bool ended = false; !ended;) {
      ended = Uniform(Take().note->ends_task);
      ring_.Release();
    }
  }

  const AttentionParams<Format>& p_;
  AttentionMemory& memory_;
  Ring ring_;
  Handoff queries_;
  int group_;
  bool takes_turns_;
};

template <class Format>
__global__ __launch_bounds__(kBlockThreads, 1) void AttendKernel(
    const __grid_constant__ AttentionParams<Format> p) {
  constexpr int kRingOffset = kQueryBytes<Format> + Format::kQueryCopyBytes;
  constexpr int kStages = (AttentionMemory::kTileBytes - kRingOffset) / Format::kStageBytes;
  static_assert(kStages >= 3 && kStages <= Ring::kMaxStages);
  static_assert(Format::kStageBytes % kTileAlignment == 0);
  constexpr int kFeedRegisters = Format::kOnlyEven ? 24 : 40;
  const int cluster = p.args.plan.cluster, warp = WarpIndex();
  auto& memory = StartBlock<AttentionMemory>(cluster);
  const Ring ring(memory.ring, memory.tiles + kRingOffset, kStages, Format::kStageBytes, cluster);

  if (warp < kMathWarps) {
    cutlass::arch::warpgroup_reg_alloc<252 - kFeedRegisters / 2>();
    AwaitEarlierKernels();
    MathGroup<Format>(p, memory, ring, warp / 4).Run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kFeedRegisters>();
    if (warp == kMathWarps) {
      if (cute::elect_one_sync()) {
        cute::prefetch_tma_descriptor(&p.queries);
        p.source.Prefetch();
        AwaitEarlierKernels();
        TileLoader<Format>(p, memory, ring).Run();
      }
    } else if (warp == kMathWarps + 1) {
      ScheduleTasks(p, memory);
    } else if constexpr (!Format::kOnlyEven) {
      if (!p.args.plan.even) InspectValues<Format>(memory, ring);
    }
  }
  FinishBlock(cluster);
}

// Describes 16-bit heads to TMA, with coordinates (byte, head, token, batch entry).
inline absl::StatusOr<CUtensorMap> MakeHeadsMap(const Heads& x, int box_heads, int box_tokens) {
  return MakeTensorMap(x.data, 2 * x.dim,
                       {{x.heads, 2 * x.head_stride, box_heads},
                        {x.tokens, 2 * x.token_stride, box_tokens},
                        {x.batch, 2 * x.batch_stride}});
}

template <class Format>
absl::Status LaunchAttend(const AttentionArgs& args, const Queue& queue) {
  const AttentionPlan& plan = args.plan;
  AttentionParams<Format> p{.args = args, .queue = queue};
  ABSL_ASSIGN_OR_RETURN(p.queries, MakeHeadsMap(args.step.q, plan.packed_heads, plan.tile_queries));
  ABSL_ASSIGN_OR_RETURN(p.source, Format::Source::For(args));
  return Launch(AttendKernel<Format>, PersistentGrid(plan.indices, plan.cluster, queue), queue, p);
}

template <class Format>
AttentionKernel KernelOf() {
  return {{Format::kKeys, Format::kChannels}, LaunchAttend<Format>};
}

}  // namespace ternd::cuda::sm90
