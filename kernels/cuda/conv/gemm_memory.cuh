#pragma once

#include "kernels/cuda/conv/gemm.h"
#include "kernels/cuda/conv/tiling.h"
#include "kernels/cuda/sm90/pipeline.cuh"

// What the warps of the convolution's GEMM share.
namespace ternd::cuda::conv {

using sm90::Barrier;
using sm90::kTileRowBytes;
using sm90::kWarpgroup;

inline constexpr int kGroupWarps = kWarpgroup / kWarp;
// The third warpgroup has these, and then one that loads.
inline constexpr int kNormWarps = kGroupWarps - 1;

struct GemmParams : GemmArgs {
  CUtensorMap image;
  Tiling tiling;
  int unfolded_axes;
  PartialTotals totals;  // If there are moments to take.
  int* f16_overflow;

  template <class Use>
  __device__ __forceinline__ void ForEachTask(Use use) const {
    for (int i = blockIdx.x; i < tiling.tasks; i += gridDim.x) use(tiling.At(i, gridDim.x));
  }
};

// The input under the first tap of a tile's first pixel.
struct Origin {
  Origin() = default;
  __device__ Origin(const GemmParams& p, const Task& task) : corner(p.tiling.CornerOf(task.tile)) {
    const Convolution& convolution = p.step.convolution;
    auto start = [&](int axis, int index) {
      return static_cast<int>(index * convolution.axes[axis].stride -
                              convolution.axes[axis].padding);
    };
    const int depth = static_cast<int>(p.step.out.size[0]);
    channel = convolution.upsample ? 0 : task.part * RoundUp(p.tiling.filter.channels, kHalfChunk);
    x = start(2, corner.x);
    y = start(1, corner.y);
    z = start(0, corner.plane % depth);
    batch_entry = corner.plane / depth;
  }

  Corner corner;
  int channel, x, y, z, batch_entry;
};

// Ends the kernel with an error once a wait has taken ten seconds, so that no fault hangs the GPU.
class Patience {
 public:
  // For each failed try. The clock is left alone until there have been many.
  __device__ void Spend() {
    if (++tries_ % kTriesPerLook != 0) return;
    const uint32_t seconds = ::cuda::ptx::get_sreg_globaltimer() >> 30;
    if (tries_ == kTriesPerLook) start_ = seconds;
    if (seconds - start_ > 10) __trap();
  }

 private:
  static constexpr uint32_t kTriesPerLook = 256;

  uint32_t tries_ = 0, start_ = 0;
};

__device__ inline void Await(const uint64_t& barrier, uint32_t phase) {
  if (Barrier::try_wait(&barrier, phase)) return;
#pragma unroll 1
  for (Patience patience; !Barrier::try_wait(&barrier, phase);) patience.Spend();
}

// One arrival for the whole warp, after all that its lanes have done.
__device__ inline void Signal(const uint64_t& barrier) {
  __syncwarp();
  if (Lane() == 0) Barrier::arrive(&barrier);
}

// A thread's place in a ring of buffers.
struct Cursor {
  __device__ void Advance() {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }

  int stages;
  int stage = 0;
  uint32_t phase = 0;
};

struct GemmMemory {
  static constexpr int kFilterStages = 6;
  static constexpr int kPatchStages = 3, kUnfoldedStages = 4;
  static constexpr int kPatchStride =
      RoundUp(TileShape{true}.loaded_pixels() * kTileRowBytes, sm90::kTileAlignment);
  static constexpr int kUnfoldedStride = TileShape{false}.loaded_pixels() * kTileRowBytes;
  static_assert(kUnfoldedStages * kUnfoldedStride <= kPatchStages * kPatchStride);

  __device__ static Cursor PixelCursor(bool patches) {
    return {patches ? kPatchStages : kUnfoldedStages};
  }
  __device__ std::byte* Pixels(bool patches, int stage) {
    return pixels + stage * (patches ? kPatchStride : kUnfoldedStride);
  }

  __device__ void InitBarriers() {
    for (int i = 0; i < kUnfoldedStages; ++i) {
      Barrier::init(&pixels_loaded[i], 1);
      Barrier::init(&pixels_normalised[i], kNormWarps);
      Barrier::init(&pixels_used[i], kTaskSlabs * kGroupWarps);
    }
    for (FilterBarriers& ring : filter_barriers) {
      for (int i = 0; i < kFilterStages; ++i) {
        Barrier::init(&ring.loaded[i], 1);
        Barrier::init(&ring.used[i], kGroupWarps);
      }
    }
    Barrier::init(&head_start, kGroupWarps);
    cutlass::arch::fence_barrier_init();
  }

  std::byte pixels[kPatchStages * kPatchStride];
  std::byte filter[kTaskSlabs][kFilterStages][kFilterBlockBytes];
  uint64_t pixels_loaded[kUnfoldedStages], pixels_normalised[kUnfoldedStages];
  uint64_t pixels_used[kUnfoldedStages];
  struct FilterBarriers {
    uint64_t loaded[kFilterStages], used[kFilterStages];
  } filter_barriers[kTaskSlabs];
  uint64_t head_start;  // Of the first math warpgroup on the second.
};

static_assert(sizeof(GemmMemory) <= sm90::kBlockMemory);

}  // namespace ternd::cuda::conv
