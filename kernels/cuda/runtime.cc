#include "kernels/cuda/runtime.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace ternd::cuda {

absl::Status ToStatus(cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  const auto code = error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                                       : absl::StatusCode::kInternal;
  return {code, absl::StrCat("CUDA: ", cudaGetErrorString(error))};
}

absl::StatusOr<Buffer> AllocateOnDevice(int64_t bytes) {
  void* data = nullptr;
  ABSL_RETURN_IF_ERROR(ToStatus(cudaMalloc(&data, bytes)))
      << "could not allocate " << bytes << " bytes on the GPU";
  return Buffer(static_cast<std::byte*>(data), [](std::byte* memory) { cudaFree(memory); });
}

absl::StatusOr<Buffer> AllocatePinned(int64_t bytes) {
  void* data = nullptr;
  ABSL_RETURN_IF_ERROR(ToStatus(cudaMallocHost(&data, bytes)))
      << "could not pin " << bytes << " bytes of host memory";
  return Buffer(static_cast<std::byte*>(data), [](std::byte* memory) { cudaFreeHost(memory); });
}

}  // namespace ternd::cuda
