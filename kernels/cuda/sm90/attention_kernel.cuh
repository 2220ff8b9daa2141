#pragma once

#include <cfloat>

#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

// Flash attention's main loop. A block takes 128 queries of one head, and its cluster shares the
// keys and values. `Format` holds a warpgroup's registers and says how tiles are stored and
// multiplied; attention_16bit.cu is the plainer of the two.
namespace ternd::cuda::sm90 {

inline constexpr int kGroupQueries = 64;
inline constexpr int kBlockQueries = kMathGroups * kGroupQueries;
// Heads lie in shared memory as panels of 64 channels.
inline constexpr int kQueryPanelBytes = kBlockQueries * kTileRowBytes;

struct AttentionTask {
  unsigned index;  // Of the head, over the whole batch.
  unsigned batch, head;
  int first_query;
};

template <class Format>
struct AttentionParams {
  CUtensorMap queries;
  typename Format::Source source;
  Heads out;
  HeadSteps steps;
  float scale;
  int keys, key_tiles;
  unsigned heads, tasks_per_head, tasks;
  int* f16_overflow;

  __device__ AttentionTask Task(unsigned task) const {
    const unsigned index = task / tasks_per_head;
    const int first_query = (task % tasks_per_head * kCluster + ClusterRank()) * kBlockQueries;
    return {index, index / heads, index % heads, first_query};
  }
};

template <class Format>
inline constexpr int kQueryBytes = kBlockQueries * Format::kDim * 2;

// Tiles go from last to first, so that the one that needs a mask is outside the loop. Values lag
// one tile behind keys, as they are used.
template <class Format>
__device__ void LoadTask(const AttentionParams<Format>& p, const AttentionTask& task, Ring& ring,
                         Handoff& handoff, std::byte* queries) {
  const int last = p.key_tiles - 1;
  p.source.LoadKeys(task, last, ring);
  const Destination to = handoff.Fill(queries, kQueryBytes<Format>);
#pragma unroll
  for (int panel = 0; panel < kQueryBytes<Format> / kQueryPanelBytes; ++panel) {
    (to + panel * kQueryPanelBytes)
        .Load(p.queries, panel * kTileRowBytes, task.first_query, task.head, task.batch);
  }
#pragma unroll 1
  for (int tile = last; tile >= 0; --tile) {
    if (tile > 0) p.source.LoadKeys(task, tile - 1, ring);
    p.source.LoadValues(task, tile, ring);
  }
}

template <class T, int kCount>
__device__ void StoreRow(T* to, int dim, const float (&sums)[kCount], int row, float multiplier,
                         int* f16_overflow) {
  auto result = [&](int i) {
    constexpr float kLargestF16 = 65504;
    float x = sums[i] * multiplier;
    // A mean of values that fit F16 fits too, though rounded weights can take it a little beyond.
    if (kIsF16<T> && fabsf(x) > kLargestF16 && fabsf(x) < 1.001F * kLargestF16)
      x = copysignf(kLargestF16, x);
    ReportOverflow<T>(x, f16_overflow);
    return x;
  };
  to += Lane() % 4 * 2;
#pragma unroll
  for (int column = 0; column < 2 * kCount; column += 8) {
    if (column >= dim) break;
    const float a = result(column / 2 + 2 * row), b = result(column / 2 + 2 * row + 1);
    if constexpr (std::is_same_v<T, float>) {
      *reinterpret_cast<float2*>(to + column) = {a, b};
    } else {
      *reinterpret_cast<uint32_t*>(to + column) = Pack<T>(a, b);
    }
  }
}

// One warpgroup's 64 queries. The scores of a tile are computed while the weights of the tile
// before it multiply their values.
template <class Format>
__device__ __forceinline__ void RunTask(const AttentionParams<Format>& p, const AttentionTask& task,
                                        int group, Ring& ring, Handoff& handoff,
                                        std::byte* queries) {
  const bool stepped = p.steps.q != nullptr;
  auto query = [&](int row) -> int {
    return task.first_query + threadIdx.x / kWarp * 16 + Lane() / 4 + 8 * row;
  };
  float log2_scales[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float scale = p.scale * kLog2E;
    if (stepped && query(row) < p.out.tokens) {
      scale = scale * p.steps.q[task.index * p.out.tokens + query(row)] * p.steps.k[task.index];
    }
    log2_scales[row] = fminf(scale, FLT_MAX);
  }
  const int last = p.key_tiles - 1;

  handoff.AwaitFull();
  Format math(queries + group * kGroupQueries * kTileRowBytes, log2_scales);
  if constexpr (Format::kQueryCopyBytes > 0) handoff.MarkEmpty();

  // The next tile in the ring: keys, until only the last values are left.
  const std::byte* next = ring.Take();
  math.StartScores(next);
  AwaitBatches<0>();
  ring.Release();
  math.Weigh(p.keys - last * Format::kKeys);
  math.PackWeights();
  next = ring.Take();

#pragma unroll 1
  for (int tile = last - 1; tile >= 0; --tile) {
    math.StartScores(next);
    math.StartValues(ring.Take());
    AwaitBatches<1>();
    ring.Release();
    math.Weigh();
    // Taken here because its branch stops ptxas from moving the wait ahead of the softmax.
    next = ring.Take();
    AwaitBatches<0>();
    ring.Release();
    math.PackWeights();
  }

  if constexpr (Format::kQueryCopyBytes == 0) handoff.MarkEmpty();
  math.StartValues(next);
  const float value_step = stepped ? p.steps.v[task.index] : 1;
  AwaitBatches<0>();
  ring.Release();
  float multipliers[2];
  math.Finish(multipliers);

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (query(row) >= p.out.tokens) continue;
    WithType(p.out.dtype, [&]<class T>(T) {
      StoreRow(reinterpret_cast<T*>(p.out.At(task.batch, task.head, query(row))), p.out.dim,
               math.sums, row, multipliers[row] * value_step, p.f16_overflow);
    });
  }
}

template <class Format>
__global__ __launch_bounds__(kBlockThreads, 1) void AttentionKernel(
    const __grid_constant__ AttentionParams<Format> p) {
  constexpr int kRingOffset = kQueryBytes<Format> + Format::kQueryCopyBytes;
  constexpr int kStages = (kTileMemory - kRingOffset) / Format::kTileBytes;
  static_assert(kStages >= 4 && kStages <= Ring::kMaxStages);
  static_assert(Format::kTileBytes % kTileAlignment == 0);
  BlockMemory& memory = StartBlock(1, kMathThreads);
  std::byte* queries = memory.tiles;
  Ring ring(memory.ring, memory.tiles + kRingOffset, kStages, Format::kTileBytes);
  Handoff handoff(memory.handoff);
  const int warp = WarpIndex();

  if (warp < kMathWarps) {
    cutlass::arch::warpgroup_reg_alloc<240>();
    for (unsigned task = ClusterIndex(); task < p.tasks; task += Clusters()) {
      RunTask(p, p.Task(task), warp / 4, ring, handoff, queries);
    }
  } else {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == kMathWarps && cute::elect_one_sync()) {
      for (unsigned task = ClusterIndex(); task < p.tasks; task += Clusters()) {
        LoadTask(p, p.Task(task), ring, handoff, queries);
      }
    }
  }
  FinishBlock();
}

// Describes 16-bit heads to TMA, with coordinates (byte, token, head, batch entry).
inline absl::StatusOr<CUtensorMap> MakeHeadsMap(const Heads& x, int box_tokens) {
  return MakeTensorMap(
      x.data, 2 * x.dim,
      {{x.tokens, 2 * x.token_stride}, {x.heads, 2 * x.head_stride}, {x.batch, 2 * x.batch_stride}},
      box_tokens);
}

template <class Format>
absl::Status LaunchAttentionKernel(const AttentionArgs& args, const typename Format::Source& source,
                                   const Queue& queue) {
  AttentionParams<Format> p{.source = source,
                            .out = args.out,
                            .steps = args.steps,
                            .scale = args.scale,
                            .f16_overflow = queue.f16_overflow};
  ABSL_ASSIGN_OR_RETURN(p.queries, MakeHeadsMap(args.q, kBlockQueries));
  p.keys = args.k.tokens;
  p.key_tiles = CeilDiv(p.keys, Format::kKeys);
  p.heads = args.q.heads;
  p.tasks_per_head = CeilDiv(args.q.tokens, kCluster * kBlockQueries);
  p.tasks = args.q.batch * p.heads * p.tasks_per_head;
  return Launch(AttentionKernel<Format>, PersistentGrid(p.tasks, queue), queue, p);
}

}  // namespace ternd::cuda::sm90
