#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/allocator.h"

namespace ternd::cuda {

// ResourceExhausted for a failed allocation, and Internal for any other error.
absl::Status ToStatus(cudaError_t error);

// Allocators for the calling thread's current device.
absl::StatusOr<Buffer> AllocateOnDevice(int64_t bytes);
absl::StatusOr<Buffer> AllocatePinned(int64_t bytes);

// Where a launcher queues its kernels. Launchers allocate nothing and do not wait.
struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  // Kernels set it to 1 when a finite result does not fit their F16 output.
  int* f16_overflow = nullptr;
  // For a kernel's blocks to share out tasks. It is 0 between kernels.
  unsigned* task_counter = nullptr;
};

}  // namespace ternd::cuda
