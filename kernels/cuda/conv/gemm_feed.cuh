#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/cuda/conv/gemm_memory.cuh"

// One thread keeps three rings full. They empty at their own paces, so it never waits for one:
// each has a feeder, whose Feed() starts one copy if there is room and says whether it did.
namespace ternd::cuda::conv {

__device__ inline bool HasRoom(const Cursor& cursor, const uint64_t* used) {
  return Barrier::test_wait(&used[cursor.stage], cursor.phase ^ 1, true);
}

// Announces the bytes that are to fill the ring's next buffer.
__device__ inline sm90::Destination Claim(Cursor& cursor, uint64_t* loaded, std::byte* buffer,
                                          int bytes) {
  const sm90::Destination to{buffer, &loaded[cursor.stage]};
  Barrier::arrive_and_expect_tx(to.arrived, bytes);
  cursor.Advance();
  return to;
}

// For one math warpgroup.
class FilterFeeder {
 public:
  __device__ FilterFeeder(const GemmParams& p, GemmMemory& memory, int group)
      : p_(p), memory_(memory), group_(group) {}

  __device__ bool done() const { return left_ == 0 && next_task_ >= p_.tiling.tasks; }

  __device__ __forceinline__ bool Feed() {
    if (done()) return false;
    if (left_ == 0) return StartTask();
    GemmMemory::FilterBarriers& barriers = memory_.filter_barriers[group_];
    if (!HasRoom(cursor_, barriers.used)) return false;
    Claim(cursor_, barriers.loaded, memory_.filter[group_][cursor_.stage], kFilterBlockBytes)
        .Copy(from_, kFilterBlockBytes);
    from_ += kFilterBlockBytes;
    --left_;
    return true;
  }

 private:
  __device__ __forceinline__ bool StartTask() {
    const FilterLayout& layout = p_.tiling.filter;
    const Task task = p_.tiling.At(next_task_, gridDim.x);
    next_task_ += gridDim.x;
    const int slab = task.SlabFor(group_);
    from_ = p_.step.filter + layout.SlabOffset(task.part * layout.slabs + slab);
    left_ = slab < layout.slabs ? layout.slab_blocks() : 0;
    return true;
  }

  const GemmParams& p_;
  GemmMemory& memory_;
  const int group_;
  Cursor cursor_{GemmMemory::kFilterStages};
  int next_task_ = blockIdx.x;
  const std::byte* from_ = nullptr;
  int left_ = 0;  // Blocks of the current task.
};

class PixelFeeder {
 public:
  __device__ PixelFeeder(const GemmParams& p, GemmMemory& memory)
      : p_(p), memory_(memory), cursor_(GemmMemory::PixelCursor(p.tile.patches)) {}

  __device__ bool done() const { return left_ == 0 && next_task_ >= p_.tiling.tasks; }

  __device__ __forceinline__ bool Feed() {
    if (done()) return false;
    if (left_ == 0) return StartTask();
    if (!HasRoom(cursor_, memory_.pixels_used)) return false;
    Load(Claim(cursor_, memory_.pixels_loaded, memory_.Pixels(p_.tile.patches, cursor_.stage),
               p_.tile.loaded_pixels() * kTileRowBytes));
    --left_;

    // In the order of the filter's blocks. A patch serves all the taps of a plane.
    const FilterLayout& layout = p_.tiling.filter;
    auto wraps = [](int& index, int size) {
      return (index = index + 1 < size ? index + 1 : 0) == 0;
    };
    if ((p_.tile.patches || (wraps(x_, layout.width) && wraps(y_, layout.height))) &&
        wraps(chunk_, layout.chunks)) {
      wraps(z_, layout.depth);
    }
    return true;
  }

 private:
  __device__ __forceinline__ bool StartTask() {
    at_ = Origin(p_, p_.tiling.At(next_task_, gridDim.x));
    next_task_ += gridDim.x;
    left_ = p_.tiling.loads();
    return true;
  }

  __device__ __forceinline__ void Load(sm90::Destination to) const {
    using Unfold = cute::SM90_TMA_LOAD_IM2COL;
    const auto& axes = p_.step.convolution.axes;
    const int channel = at_.channel + chunk_ * kChunkChannels;
    const int dz = z_ * static_cast<int>(axes[0].dilation);
    const uint16_t dy = y_ * axes[1].dilation, dx = x_ * axes[2].dilation;
    if (p_.tile.patches) {
      to.Load(p_.image, channel * 2, at_.x, at_.y, at_.z + dz, at_.batch_entry);
    } else if (p_.unfolded_axes == 1) {
      const int line = at_.corner.plane * p_.tiling.height + at_.y;
      Unfold::copy(&p_.image, to.arrived, to.data, channel, at_.x, line, dx);
    } else if (p_.unfolded_axes == 2) {
      Unfold::copy(&p_.image, to.arrived, to.data, channel, at_.x, at_.y, at_.corner.plane, dx, dy);
    } else {
      Unfold::copy(&p_.image, to.arrived, to.data, channel, at_.x, at_.y, at_.z, at_.batch_entry,
                   dx, dy, static_cast<uint16_t>(dz));
    }
  }

  const GemmParams& p_;
  GemmMemory& memory_;
  Cursor cursor_;
  int next_task_ = blockIdx.x;
  Origin at_{};
  int left_ = 0;                           // Loads of the current task.
  int z_ = 0, chunk_ = 0, y_ = 0, x_ = 0;  // Of the next one.
};

__device__ __forceinline__ void FeedRings(const GemmParams& p, GemmMemory& memory) {
  static_assert(kTaskSlabs == 2);
  // A quarter of the time that the tensor cores take over a block of the filter.
  constexpr int kPauseNanoseconds = 64;
  PixelFeeder pixels(p, memory);
  FilterFeeder first(p, memory, 0), second(p, memory, 1);
  Patience patience;
  while (!pixels.done() || !first.done() || !second.done()) {
    if (pixels.Feed() + first.Feed() + second.Feed() > 0) {
      patience = {};
    } else {
      patience.Spend();
      __nanosleep(kPauseNanoseconds);
    }
  }
}

}  // namespace ternd::cuda::conv
