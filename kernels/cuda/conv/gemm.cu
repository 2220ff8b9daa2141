#include <algorithm>

#include "kernels/cuda/conv/gemm.h"
#include "kernels/cuda/conv/gemm_epilogue.cuh"
#include "kernels/cuda/conv/gemm_feed.cuh"
#include "kernels/cuda/conv/gemm_norm.cuh"
#include "kernels/cuda/conv/image_map.h"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace ternd::cuda::conv {
namespace {

static_assert(kTaskSlabs == sm90::kMathGroups);
constexpr int kThreads = sm90::kBlockThreads;
constexpr int kMathRegisters = 208, kOtherRegisters = 88;

// One math warpgroup. The second stays a load of pixels behind the first, so each has the tensor
// cores to itself while the other stores its results.
template <class Half>
class Multiplier {
 public:
  __device__ Multiplier(const GemmParams& p, GemmMemory& memory, int group)
      : p_(p), memory_(memory), group_(group), pixels_(GemmMemory::PixelCursor(p.tile.patches)) {}

  __device__ __forceinline__ void Run() {
    const int slabs = p_.tiling.filter.slabs;
    if (p_.totals.data != nullptr && Lane() % 4 == 0) {
      for (int slab = 0; slab < slabs; ++slab) *TotalsOf(p_, slab) = {};
    }
    if (group_ > 0) Await(memory_.head_start, 0);
    p_.ForEachTask([&](const Task& task) {
      const int slab = task.SlabFor(group_);
      if (slab >= slabs) return SitOut();
      const TileFinisher finisher(p_, task, slab);
      TileSums sums;
      Multiply(task, sums);
      finisher.Run(sums);
    });
  }

 private:
  __device__ void AwaitPixels() const {
    const bool normalised = p_.activation.affines != nullptr;
    Await((normalised ? memory_.pixels_normalised : memory_.pixels_loaded)[pixels_.stage],
          pixels_.phase);
  }

  __device__ void SitOut() {
    for (int i = 0; i < p_.tiling.loads(); ++i, pixels_.Advance()) {
      AwaitPixels();
      Signal(memory_.pixels_used[pixels_.stage]);
    }
  }

  // A product's size is part of the instruction.
  template <int kSteps, int kHeight = kMostTileHeight>
  __device__ __forceinline__ void Start(TileSums& sums, sm90::TileDescriptor weights,
                                        sm90::TileDescriptor pixels, bool add) const {
    if constexpr (kHeight > kLeastTileHeight) {
      if (p_.tile.height < kHeight) {
        return Start<kSteps, kHeight - kTileHeightStep>(sums, weights, pixels, add);
      }
    }
    using Product = sm90::Wgmma<Half, kHeight * kTileWidth>;
    sm90::Batch([&] {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int offset = step * sm90::kStepBytes;
        Product::Start(reinterpret_cast<typename Product::Sum&>(sums), weights + offset,
                       pixels + offset, add || step > 0);
      }
    });
  }

  // A tap's pixels are a window on the patch. The tensor cores undo the swizzle by the address that
  // they read, as TMA applied it, so a window may start at any pixel.
  __device__ __forceinline__ void Multiply(const Task& task, TileSums& sums) {
    const FilterLayout& layout = p_.tiling.filter;
    const int height = p_.tile.patches ? layout.height : 1,
              width = p_.tile.patches ? layout.width : 1;
    const int pitch = p_.tile.patches ? kPatchWidth : kTileWidth;
    const int phase = p_.step.convolution.upsample ? task.part / 2 * pitch + task.part % 2 : 0;
    GemmMemory::FilterBarriers& barriers = memory_.filter_barriers[group_];

    // Buffers go back one batch late, so that the tensor cores always have the next in hand.
    int held_filter = -1, held_pixels = -1;
    auto release = [&] {
      if (held_filter >= 0) Signal(barriers.used[held_filter]);
      if (held_pixels < 0) return;
      Signal(memory_.pixels_used[held_pixels]);
      if (std::exchange(owes_start_, false)) Signal(memory_.head_start);
    };
    int y = 0, x = 0, tap = 0, channels_left = layout.channels;
#pragma unroll 1
    for (int block = 0; block < layout.slab_blocks(); ++block) {
      if (y == 0 && x == 0) AwaitPixels();
      Await(barriers.loaded[filter_.stage], filter_.phase);
      const sm90::TileDescriptor weights(memory_.filter[group_][filter_.stage]);
      const auto window = sm90::TileDescriptor::WithRunsApart(
          memory_.Pixels(p_.tile.patches, pixels_.stage) + (phase + y * pitch + x) * kTileRowBytes,
          pitch * kTileRowBytes);
      if (channels_left > kHalfChunk) {
        Start<sm90::kStepsPerTileRow>(sums, weights, window, block > 0);
      } else {
        Start<sm90::kStepsPerTileRow / 2>(sums, weights, window, block > 0);
      }
      sm90::AwaitBatches<1>();
      release();
      held_filter = filter_.stage;
      held_pixels = -1;
      filter_.Advance();
      if (++tap == layout.height * layout.width) {
        tap = 0;
        channels_left =
            channels_left > kChunkChannels ? channels_left - kChunkChannels : layout.channels;
      }
      if (++x < width) continue;
      x = 0;
      if (++y < height) continue;
      y = 0;
      held_pixels = pixels_.stage;
      pixels_.Advance();
    }
    sm90::AwaitBatches<0>();
    sm90::Pin(sums);
    release();
  }

  const GemmParams& p_;
  GemmMemory& memory_;
  const int group_;
  Cursor pixels_, filter_{GemmMemory::kFilterStages};
  bool owes_start_ = group_ == 0;
};

template <class Half>
__global__ __launch_bounds__(kThreads,
                             1) void ConvGemmKernel(const __grid_constant__ GemmParams p) {
  extern __shared__ __align__(sm90::kTileAlignment) std::byte shared[];
  // Through a shuffle, or ptxas works it out afresh from a slow special register at every use.
  const uint32_t address = __shfl_sync(kAllLanes, cute::cast_smem_ptr_to_uint(shared), 0);
  auto& memory = *static_cast<GemmMemory*>(__cvta_shared_to_generic(address));
  if (threadIdx.x == 0) memory.InitBarriers();
  __syncthreads();
  AwaitEarlierKernels();
  const int warp = WarpIndex(), group = warp / kGroupWarps;
  if (group < kTaskSlabs) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    Multiplier<Half>(p, memory, group).Run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kOtherRegisters>();
    if (warp % kGroupWarps < kNormWarps) {
      if (kIsF16<Half> && p.activation.affines != nullptr) Normaliser(p, memory).Run();
    } else if (cute::elect_one_sync()) {
      FeedRings(p, memory);
    }
  }
}

}  // namespace

absl::Status LaunchGemm(const GemmArgs& args, Workspace& workspace, const Queue& queue) {
  const ConvStep& step = args.step;
  GemmParams p{
      args, {}, Tiling(step, args.tile), UnfoldedAxes(step.convolution), {}, queue.f16_overflow};
  ABSL_ASSIGN_OR_RETURN(p.image, args.tile.patches
                                     ? MapPatches(step.in, args.tile)
                                     : MapUnfolded(step.in, step.convolution, args.tile));
  const int blocks = std::min(p.tiling.tasks, queue.multiprocessors);
  if (step.out_moments.groups > 0) {
    p.totals = {.rows = kTaskSlabs * blocks, .channels = p.tiling.filter.slabs * kSlabOutputs};
    ABSL_ASSIGN_OR_RETURN(p.totals.data,
                          workspace.NewArray<float2>(int64_t{p.totals.rows} * p.totals.channels));
  }
  const auto kernel = step.in.dtype == DType::kF16 ? ConvGemmKernel<F16> : ConvGemmKernel<BF16>;
  ABSL_RETURN_IF_ERROR(Launch(kernel, {dim3(blocks), kThreads, sizeof(GemmMemory)}, queue, p));
  return p.totals.data == nullptr ? absl::OkStatus() : LaunchMoments(step, p.totals, queue);
}

}  // namespace ternd::cuda::conv
