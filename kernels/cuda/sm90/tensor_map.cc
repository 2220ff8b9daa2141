#include "kernels/cuda/sm90/tensor_map.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <array>

#include "absl/strings/str_cat.h"

namespace ternd::cuda::sm90 {
namespace {

// Looked up at run time, so that the program starts without a driver.
PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

absl::StatusOr<CUtensorMap> MakeTensorMap(const void* data, int64_t row_bytes,
                                          absl::Span<const TensorAxis> axes) {
  static const auto encode = FindEncoder();
  if (encode == nullptr) return absl::InternalError("the driver lacks cuTensorMapEncodeTiled");

  constexpr int kMaxRank = 5;
  std::array<cuuint64_t, kMaxRank> sizes = {static_cast<cuuint64_t>(row_bytes)};
  std::array<cuuint64_t, kMaxRank - 1> strides = {};
  std::array<cuuint32_t, kMaxRank> box = {kTileRowBytes};
  for (size_t i = 0; i < axes.size(); ++i) {
    sizes.at(i + 1) = axes[i].size;
    strides.at(i) = axes[i].stride_bytes;
    box.at(i + 1) = axes[i].box;
  }
  constexpr std::array<cuuint32_t, kMaxRank> kEveryElement = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, axes.size() + 1, const_cast<void*>(data),
             sizes.data(), strides.data(), box.data(), kEveryElement.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    return absl::InternalError(absl::StrCat("cuTensorMapEncodeTiled failed with code ", result));
  }
  return map;
}

}  // namespace ternd::cuda::sm90
