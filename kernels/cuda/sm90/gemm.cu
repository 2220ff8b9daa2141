#include <algorithm>
#include <utility>

#include "kernels/cuda/operand.h"
#include "kernels/cuda/sm90/gemm.h"
#include "kernels/cuda/sm90/gemm_epilogue.cuh"
#include "kernels/cuda/sm90/gemm_mainloop.cuh"

namespace ternd::cuda::sm90 {
namespace {

// The loading warp's three neighbours run the epilogue.
constexpr int kEpilogueWarps = 3;
constexpr int kMathRegisters = 200;
constexpr int kOtherRegisters = 104;

struct BlockMemory {
  static constexpr int kTileBytes = 226 * 1024;

  std::byte tiles[kTileBytes];
  Ring::Barriers ring;
  Handoff::Barriers handoff;

  __device__ void Init(int cluster) {
    ring.Init(cluster);
    handoff.Init(kMathThreads, kEpilogueWarps * kWarp);
  }
};

struct Params {
  CUtensorMap tokens;
  CUtensorMap dense_weights;
  GemmTiling tiling;
  EpilogueParams finish;
  int stages, stage_bytes;
};

template <class Mainloop>
__device__ void LoadTile(const Params& p, const GemmTile& tile, Ring& ring) {
  const WeightView& weight = p.finish.weight;
  const int token_bytes = p.tiling.widest_tokens() * kTileRowBytes;
  const int my_first_token = ClusterRank() * p.tiling.widest_tokens() / kCluster;
  const int fills = weight.groups() * sizeof(typename Mainloop::Element);
  for (int stage = 0; stage < fills; ++stage) {
    const Destination to = ring.Claim();
    to.Expect(Mainloop::WeightBytesIn(stage) + token_bytes);
#pragma unroll
    for (int i = 0; i < kTileSlabs; ++i) {
      Mainloop::LoadSlab(weight, p.dense_weights, tile.slabs[i], stage, i, to);
    }
    (to + Mainloop::kWeightBytes + my_first_token * kTileRowBytes)
        .Broadcast(p.tokens, stage * kTileRowBytes, tile.first_token + my_first_token);
  }
}

template <class Mainloop, int kTokens>
__device__ __forceinline__ void MultiplyTile(int groups, int warp, Ring& ring, Handoff& handoff,
                                             std::byte* staging) {
  typename Wgmma<typename Mainloop::Element, kTokens>::Sum sum;
  // With the first group inside the loop, ptxas keeps every width's sums alive at once.
  Mainloop::template MultiplyGroup<kTokens>(ring, warp / 4, true, sum);
#pragma unroll 1
  for (int group = 1; group < groups; ++group) {
    Mainloop::template MultiplyGroup<kTokens>(ring, warp / 4, false, sum);
  }
  Mainloop::Finish(ring);
  Pin(sum);
  handoff.AwaitEmpty();
  Stage<Mainloop>(sum, warp, staging);
  handoff.MarkFull();
}

// A product's width is part of the instruction, so there is a loop for each.
template <class Mainloop, int... kIndex, class... Args>
__device__ __forceinline__ void MultiplyTileOfWidth(int units,
                                                    std::integer_sequence<int, kIndex...>,
                                                    Args&&... args) {
  (void)((units == kIndex + 1 &&
          (MultiplyTile<Mainloop, (kIndex + 1) * kTokenUnit>(args...), true)) ||
         ...);
}

template <class Mainloop>
__global__ __launch_bounds__(kBlockThreads, 1) void GemmKernel(const __grid_constant__ Params p) {
  using Finisher = TileFinisher<typename Mainloop::Staged>;
  constexpr int kAllFinishers = kMathWarps + kEpilogueWarps;
  auto& memory = StartBlock<BlockMemory>(kCluster);
  AwaitEarlierKernels();
  Ring ring(memory.ring, memory.tiles, p.stages, p.stage_bytes, kCluster);
  Handoff handoff(memory.handoff);
  std::byte* staging = memory.tiles + p.stages * p.stage_bytes;
  const int warp = WarpIndex();
  const int tasks = p.tiling.tasks();
  auto tile = [&](int task) { return p.tiling.Tile(task, ClusterRank()); };

  if (warp < kMathWarps) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    int task = ClusterIndex();
    for (; task < tasks; task += Clusters()) {
      MultiplyTileOfWidth<Mainloop>(tile(task).units,
                                    std::make_integer_sequence<int, kMaxTileUnits>{},
                                    p.finish.weight.groups(), warp, ring, handoff, staging);
    }
    // Nothing hides the last epilogue, so every warp joins in.
    handoff.AwaitOwnRound();
    Finisher(p.finish, tile(task - Clusters()), staging, kEpilogueWarps + warp, kAllFinishers)
        .Run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kOtherRegisters>();
    if (warp > kMathWarps) {
      for (int task = ClusterIndex(); task < tasks; task += Clusters()) {
        const int workers = task + Clusters() < tasks ? kEpilogueWarps : kAllFinishers;
        handoff.AwaitFull();
        Finisher(p.finish, tile(task), staging, warp - kMathWarps - 1, workers).Run();
        __syncwarp();
        handoff.MarkEmpty();
      }
    } else if (cute::elect_one_sync()) {
      for (int task = ClusterIndex(); task < tasks; task += Clusters()) {
        LoadTile<Mainloop>(p, tile(task), ring);
      }
    }
  }
  FinishBlock(kCluster);
}

template <class Mainloop>
absl::Status LaunchWith(const EpilogueParams& finish, const Queue& queue) {
  constexpr int64_t kElementBytes = sizeof(typename Mainloop::Element);
  const Operand& x = finish.x;
  const WeightView& weight = finish.weight;
  const auto* block = std::get_if<QkvMlpEpilogue>(&finish.epilogue);
  Params p{.tiling = GemmTiling(weight, block != nullptr ? block->mlp.columns : 0, x.tokens,
                                x.columns * kElementBytes, queue.multiprocessors / kCluster),
           .finish = finish};

  const int tokens = p.tiling.widest_tokens();
  p.stage_bytes = Mainloop::kWeightBytes + tokens * kTileRowBytes;
  p.stages = std::min((BlockMemory::kTileBytes - tokens * kStagedTokenBytes) / p.stage_bytes,
                      Ring::kMaxStages);
  ABSL_ASSIGN_OR_RETURN(
      p.tokens,
      MakeTensorMap(x.values.data, x.columns * kElementBytes,
                    {{x.tokens, x.values.row_stride * kElementBytes, tokens / kCluster}}));
  if (weight.encoding != WeightEncoding::kTernary) {
    const int64_t row_bytes = weight.columns * kElementBytes;
    ABSL_ASSIGN_OR_RETURN(p.dense_weights, MakeTensorMap(weight.values, row_bytes,
                                                         {{weight.rows, row_bytes, kSlabRows}}));
  }
  return Launch(GemmKernel<Mainloop>, PersistentGrid(p.tiling.tasks(), kCluster, queue), queue, p);
}

}  // namespace

absl::Status LaunchGemm(const Operand& x, const WeightView& weight, const Epilogue& epilogue,
                        const Queue& queue) {
  const EpilogueParams finish{epilogue, x, weight, queue.f16_overflow};
  if (weight.encoding == WeightEncoding::kInt8) {
    return LaunchWith<DenseMainloop<int8_t, BF16>>(finish, queue);
  }
  if (x.scales == nullptr) return LaunchWith<TernaryMainloop<BF16, BF16>>(finish, queue);
  // The sums of a scaled operand fit F16, which keeps three more bits of them.
  static_assert(kScaledOperandNorm * WeightView::kPackedRowNorm < 65504);
  if (weight.encoding == WeightEncoding::kF16) {
    return LaunchWith<DenseMainloop<F16, F16>>(finish, queue);
  }
  if (x.values.dtype == DType::kF16) return LaunchWith<TernaryMainloop<F16, F16>>(finish, queue);
  return LaunchWith<TernaryMainloop<BF16, F16>>(finish, queue);
}

}  // namespace ternd::cuda::sm90
