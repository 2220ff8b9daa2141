#include "kernels/cuda/conv/image_map.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/sm90/tensor_map.h"

namespace ternd::cuda::conv {
namespace {

constexpr int kMaxRank = kImageAxes + 2;

// Looked up at run time, so that the program starts without a driver.
PFN_cuTensorMapEncodeIm2col_v12000 FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeIm2col", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeIm2col_v12000>(function);
}

// How far past the image's last pixel the first tap of an output may lie.
int64_t UpperCorner(const ConvAxis& axis) { return axis.padding - (axis.reach() - 1); }

}  // namespace

absl::StatusOr<CUtensorMap> MapPatches(const Image& image, TileShape tile) {
  const int64_t pixel = image.channels * SizeOf(image.dtype);
  const int64_t line = image.width() * pixel, plane = image.height() * line;
  return sm90::MakeTensorMap(image.data, pixel,
                             {{image.width(), pixel, kPatchWidth},
                              {image.height(), line, tile.height + kPatchBorder},
                              {image.size[0], plane},
                              {image.batch, image.size[0] * plane}});
}

int UnfoldedAxes(const Convolution& convolution) {
  int axes = kImageAxes;
  while (axes > 1 && convolution.axes[kImageAxes - axes] == ConvAxis{}) --axes;
  return axes;
}

bool CanUnfold(const Convolution& convolution) {
  // The axes share 16 bits for each corner, and 16 for a tap's offset.
  constexpr int64_t kMostStride = 8;
  const int64_t limit = int64_t{1} << (16 / UnfoldedAxes(convolution) - 1);
  return std::ranges::all_of(convolution.axes, [&](const ConvAxis& axis) {
    return axis.stride <= kMostStride && axis.padding <= limit && axis.reach() <= 2 * limit &&
           UpperCorner(axis) >= -limit && UpperCorner(axis) < limit;
  });
}

absl::StatusOr<CUtensorMap> MapUnfolded(const Image& image, const Convolution& convolution,
                                        TileShape tile) {
  static const auto encode = FindEncoder();
  if (encode == nullptr) return absl::InternalError("the driver lacks cuTensorMapEncodeIm2col");

  const int axes = UnfoldedAxes(convolution);
  std::array<cuuint64_t, kMaxRank> sizes = {static_cast<cuuint64_t>(image.channels)};
  std::array<cuuint64_t, kMaxRank - 1> strides = {sizes[0] * SizeOf(image.dtype)};
  std::array<int, kImageAxes> lower{}, upper{};
  std::array<cuuint32_t, kMaxRank> steps = {1, 1, 1, 1, 1};
  for (int i = 0; i < axes; ++i) {
    const ConvAxis& axis = convolution.axes[kImageAxes - 1 - i];
    lower.at(i) = static_cast<int>(-axis.padding);
    upper.at(i) = static_cast<int>(UpperCorner(axis));
    steps.at(i + 1) = axis.stride;
    sizes.at(i + 1) = image.size[kImageAxes - 1 - i];
    strides.at(i + 1) = strides.at(i) * sizes.at(i + 1);
  }
  sizes.at(axes + 1) = image.bytes() / strides.at(axes);
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, axes + 2, image.data, sizes.data(),
             strides.data(), lower.data(), upper.data(), kChunkChannels, tile.pixels(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    return absl::InternalError(absl::StrCat("cuTensorMapEncodeIm2col failed with code ", result));
  }
  // Drivers up to CUDA 13.1 set a bit that is wrong for tensors under 128 KiB. CUTLASS clears it
  // too.
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver <= 13010 && image.bytes() < 128 << 10) map.opaque[1] &= ~(cuuint64_t{1} << 21);
  return map;
}

}  // namespace ternd::cuda::conv
