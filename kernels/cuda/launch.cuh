#pragma once

#include <cuda_runtime.h>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = ~0U;

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // Blocks to a cluster, along x.
};

// Queues a kernel that may start while the one before it finishes, which hides the gap between
// them. It must call AwaitEarlierKernels() before it touches memory that another kernel uses.
template <class Params>
absl::Status Launch(void (*kernel)(Params), const Grid& grid, const Queue& queue,
                    const Params& params) {
  if (grid.shared_bytes > 0) {
    ABSL_RETURN_IF_ERROR(ToStatus(cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes)));
  }
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = queue.stream,
                                  .attrs = attributes,
                                  .numAttrs = grid.cluster > 1 ? 2U : 1U};
  return ToStatus(cudaLaunchKernelEx(&config, kernel, params));
}

// Also lets the next kernel start its own set-up.
__device__ inline void AwaitEarlierKernels() {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
}

// `from` and `bytes` are multiples of 16.
__device__ inline void PrefetchToL2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

__device__ inline int Lane() { return threadIdx.x % kWarp; }

// Through a shuffle, so that the compiler knows that it is the same in every lane.
__device__ inline int WarpIndex() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// Whether it holds in any lane. The compiler then knows that the warp branches as one.
__device__ inline bool Uniform(bool condition) { return __any_sync(kAllLanes, condition) != 0; }

}  // namespace ternd::cuda
