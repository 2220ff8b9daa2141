#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cstddef>
#include <cstdint>
#include <cuda/ptx>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sm90/tensor_map.h"

// What the warp-specialised kernels share. A block has two warpgroups that multiply, then one
// whose first warp feeds them through a ring of buffers in shared memory.
namespace ternd::cuda::sm90 {

inline constexpr int kWarpgroup = 128;
inline constexpr int kMathGroups = 2;
inline constexpr int kMathThreads = kMathGroups * kWarpgroup;
inline constexpr int kMathWarps = kMathThreads / kWarp;
inline constexpr int kBlockThreads = kMathThreads + kWarpgroup;

// Room for tiles: all that a block may have, less a kilobyte for barriers.
inline constexpr int kTileMemory = 226 * 1024;
inline constexpr int kBlockMemory = 227 * 1024;
// The swizzle repeats after this many bytes, so tiles start on multiples of it.
inline constexpr int kTileAlignment = 8 * kTileRowBytes;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

__device__ inline int Clusters() { return gridDim.x / kCluster; }
__device__ inline int ClusterIndex() { return blockIdx.x / kCluster; }
__device__ inline int ClusterRank() { return blockIdx.x % kCluster; }

// A persistent grid: one block for each multiprocessor, or fewer if there is less work.
inline Grid PersistentGrid(int64_t cluster_tasks, const Queue& queue) {
  const int64_t clusters = std::min<int64_t>(cluster_tasks, queue.multiprocessors / kCluster);
  return {dim3(clusters * kCluster), kBlockThreads, kBlockMemory, kCluster};
}

// A place in shared memory that TMA is to fill, and the barrier that counts the bytes.
struct Destination {
  std::byte* data;
  uint64_t* arrived;

  __device__ Destination operator+(int bytes) const { return {data + bytes, arrived}; }

  __device__ void Copy(const void* from, int bytes) const {
    cute::SM90_BULK_COPY_G2S::copy(from, arrived, data, bytes);
  }

  template <class... Coordinates>
  __device__ void Load(const CUtensorMap& map, Coordinates... at) const {
    cute::SM90_TMA_LOAD::copy(&map, arrived, kNoHint, data, at...);
  }

  // To this place in every block of the cluster.
  template <class... Coordinates>
  __device__ void Broadcast(const CUtensorMap& map, Coordinates... at) const {
    cute::SM90_TMA_LOAD_MULTICAST::copy(&map, arrived, kEveryBlock, kNoHint, data, at...);
  }

  __device__ void Broadcast(const void* from, int bytes) const {
    namespace ptx = ::cuda::ptx;
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, data, from, bytes, arrived,
                       uint16_t{kEveryBlock});
  }

  static constexpr uint16_t kEveryBlock = (1 << kCluster) - 1;
  static constexpr auto kNoHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
};

// One thread's place in a ring of buffers. A buffer is filled again only when the math warps of
// the whole cluster have released it, since a broadcast writes to all of their blocks.
class Ring {
 public:
  static constexpr int kMaxStages = 16;

  struct Barriers {
    uint64_t full[kMaxStages], empty[kMaxStages];

    __device__ void Init() {
      for (int i = 0; i < kMaxStages; ++i) {
        Barrier::init(&full[i], 1);
        Barrier::init(&empty[i], kMathWarps * kCluster);
      }
    }
  };

  __device__ Ring(Barriers& barriers, std::byte* memory, int stages, int stage_bytes)
      : barriers_(barriers), memory_(memory), stages_(stages), stage_bytes_(stage_bytes) {}

  // For the loading thread: waits for a free buffer, into which `bytes` must then arrive.
  __device__ Destination Fill(int bytes) {
    Barrier::wait(&barriers_.empty[next_], phase_ ^ 1);
    uint64_t* full = &barriers_.full[next_];
    Barrier::arrive_and_expect_tx(full, bytes);
    return {Advance(), full};
  }

  // For a math warp: waits for the next full buffer.
  __device__ const std::byte* Take() {
    Barrier::wait(&barriers_.full[next_], phase_);
    return Advance();
  }

  // Gives back the oldest buffer that this warp holds.
  __device__ void Release() {
    __syncwarp();  // One lane signals for all, so their reads of the buffer must come first.
    Barrier::arrive(&barriers_.empty[oldest_], Lane(), Lane() < kCluster);
    if (++oldest_ == stages_) oldest_ = 0;
  }

 private:
  __device__ std::byte* Advance() {
    std::byte* buffer = memory_ + next_ * stage_bytes_;
    if (++next_ == stages_) {
      next_ = 0;
      phase_ ^= 1;
    }
    return buffer;
  }

  Barriers& barriers_;
  std::byte* memory_;
  int stages_, stage_bytes_;
  int next_ = 0, oldest_ = 0;
  uint32_t phase_ = 0;
};

// One thread's view of a single buffer that passes back and forth within a block.
class Handoff {
 public:
  struct Barriers {
    uint64_t full, empty;

    __device__ void Init(int writers, int readers) {
      Barrier::init(&full, writers);
      Barrier::init(&empty, readers);
    }
  };

  __device__ explicit Handoff(Barriers& barriers) : barriers_(barriers) {}

  __device__ void AwaitEmpty() { Barrier::wait(&barriers_.empty, phase_ ^= 1); }
  __device__ void MarkFull() { Barrier::arrive(&barriers_.full); }

  // In place of those two, when TMA writes the buffer.
  __device__ Destination Fill(std::byte* buffer, int bytes) {
    AwaitEmpty();
    Barrier::arrive_and_expect_tx(&barriers_.full, bytes);
    return {buffer, &barriers_.full};
  }

  __device__ void AwaitFull() { Barrier::wait(&barriers_.full, (phase_ ^= 1) ^ 1); }
  __device__ void MarkEmpty() { Barrier::arrive(&barriers_.empty); }

  // For a writer that also reads what it has just marked full.
  __device__ void AwaitOwnRound() { Barrier::wait(&barriers_.full, phase_ ^ 1); }

 private:
  Barriers& barriers_;
  uint32_t phase_ = 0;
};

struct BlockMemory {
  std::byte tiles[kTileMemory];
  Ring::Barriers ring;
  Handoff::Barriers handoff;
};
static_assert(sizeof(BlockMemory) <= kBlockMemory);

// Sets up the barriers of the whole cluster. Every thread calls it first.
__device__ inline BlockMemory& StartBlock(int handoff_writers, int handoff_readers) {
  extern __shared__ __align__(kTileAlignment) std::byte shared[];
  auto& memory = *reinterpret_cast<BlockMemory*>(shared);
  if (threadIdx.x == 0) {
    memory.ring.Init();
    memory.handoff.Init(handoff_writers, handoff_readers);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  AwaitEarlierKernels();
  return memory;
}

// Every thread calls it last: a block must outlive its neighbour's signals to it.
__device__ inline void FinishBlock() {
  __syncwarp();
  cute::cluster_sync();
}

}  // namespace ternd::cuda::sm90
