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

// All the shared memory that a block may have.
inline constexpr int kBlockMemory = 227 * 1024;
// The swizzle repeats after this many bytes, so tiles start on multiples of it.
inline constexpr int kTileAlignment = 8 * kTileRowBytes;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

__device__ inline int Clusters() { return gridDim.x / kCluster; }
__device__ inline int ClusterIndex() { return blockIdx.x / kCluster; }
__device__ inline int ClusterRank() { return blockIdx.x % kCluster; }

// A persistent grid: one block for each multiprocessor, or fewer if there is less work.
inline Grid PersistentGrid(int64_t cluster_tasks, int cluster, const Queue& queue) {
  const int64_t clusters = std::min<int64_t>(cluster_tasks, queue.multiprocessors / cluster);
  return {dim3(clusters * cluster), kBlockThreads, kBlockMemory, cluster};
}

// A place in shared memory that TMA is to fill, and the barrier that counts the bytes.
struct Destination {
  std::byte* data;
  uint64_t* arrived;

  __device__ Destination operator+(int bytes) const { return {data + bytes, arrived}; }

  // Call it once, with all the bytes that are to arrive.
  __device__ void Expect(int bytes) const { Barrier::arrive_and_expect_tx(arrived, bytes); }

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

    __device__ void Init(int cluster) {
      for (int i = 0; i < kMaxStages; ++i) {
        Barrier::init(&full[i], 1);
        Barrier::init(&empty[i], kMathWarps * cluster);
      }
    }
  };

  __device__ Ring(Barriers& barriers, std::byte* memory, int stages, int stage_bytes, int cluster)
      : barriers_(barriers),
        memory_(memory),
        stages_(stages),
        stage_bytes_(stage_bytes),
        cluster_(cluster) {}

  // The one that Claim() or Take() will return.
  __device__ int next_stage() const { return next_; }
  __device__ std::byte* Buffer(int stage) const { return memory_ + stage * stage_bytes_; }

  // For the loading thread: waits for a free buffer.
  __device__ Destination Claim() {
    Barrier::wait(&barriers_.empty[next_], phase_ ^ 1);
    uint64_t* full = &barriers_.full[next_];
    return {Advance(), full};
  }

  // For a buffer whose bytes were counted by another barrier.
  __device__ void MarkFull(int stage) const { Barrier::arrive(&barriers_.full[stage]); }

  // For a math warp: waits for the next full buffer.
  __device__ const std::byte* Take() {
    Barrier::wait(&barriers_.full[next_], phase_);
    return Advance();
  }

  // Gives back the oldest buffer that this warp holds.
  __device__ void Release() {
    __syncwarp();  // One lane signals for all, so their reads of the buffer must come first.
    Barrier::arrive(&barriers_.empty[oldest_], Lane(), Lane() < cluster_);
    if (++oldest_ == stages_) oldest_ = 0;
  }

 private:
  __device__ std::byte* Advance() {
    std::byte* buffer = Buffer(next_);
    if (++next_ == stages_) {
      next_ = 0;
      phase_ ^= 1;
    }
    return buffer;
  }

  Barriers& barriers_;
  std::byte* memory_;
  int stages_, stage_bytes_, cluster_;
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
    const Destination to{buffer, &barriers_.full};
    to.Expect(bytes);
    return to;
  }

  __device__ void AwaitFull() { Barrier::wait(&barriers_.full, (phase_ ^= 1) ^ 1); }
  __device__ void MarkEmpty() { Barrier::arrive(&barriers_.empty); }

  // For a writer that also reads what it has just marked full.
  __device__ void AwaitOwnRound() { Barrier::wait(&barriers_.full, phase_ ^ 1); }

 private:
  Barriers& barriers_;
  uint32_t phase_ = 0;
};

// Sets up the barriers of the whole cluster. Every thread calls it first.
template <class Memory>
__device__ Memory& StartBlock(int cluster) {
  static_assert(sizeof(Memory) <= kBlockMemory);
  extern __shared__ __align__(kTileAlignment) std::byte shared[];
  auto& memory = *reinterpret_cast<Memory*>(shared);
  if (threadIdx.x == 0) {
    memory.Init(cluster);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (cluster > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  return memory;
}

// Every thread calls it last: a block must outlive its neighbour's signals to it.
__device__ inline void FinishBlock(int cluster) {
  __syncwarp();
  if (cluster > 1) cute::cluster_sync();
}

}  // namespace ternd::cuda::sm90
