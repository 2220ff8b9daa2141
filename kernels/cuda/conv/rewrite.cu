#include <algorithm>

#include "kernels/cuda/conv/rewrite.h"
#include "kernels/cuda/numbers.cuh"

namespace ternd::cuda::conv {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 8;
constexpr float kLargestValue = 0x1p15F;

struct Params {
  Image from, to;
  Activation activation;
  ConvAxis merged;                 // The taps that become channels.
  int from_channels, to_channels;  // Of a group.
  // Null if nothing needs scaling. Otherwise the largest magnitude of each block, and their step.
  float *largest, *step;
};

__device__ float Normalised(const Params& p, float value, int channel) {
  const auto [scale, shift] = p.activation.affines[channel];
  value = fmaf(value, scale, shift);
  return p.activation.silu ? SiluOfTwice(value / 2) : value;
}

// The values of the new image from `index`, which is a multiple of eight.
template <class From>
__device__ Octet Gather(const Params& p, int64_t index) {
  const int64_t pixel = index / p.to.channels;
  const int channel = static_cast<int>(index - pixel * p.to.channels);
  const int first = channel / p.to_channels * p.from_channels, column = channel % p.to_channels;
  const From* const from = reinterpret_cast<const From*>(p.from.data) + first;
  Octet x{};
  if (p.merged == ConvAxis{}) {
    x = LoadUpTo(from + pixel * p.from.channels + column, p.from_channels - column);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      if (p.activation.affines != nullptr && column + i < p.from_channels) {
        x[i] = Normalised(p, x[i], first + column + i);
      }
    }
    return x;
  }
  const int64_t line = pixel / p.to.width();
  const int64_t origin = (pixel - line * p.to.width()) * p.merged.stride - p.merged.padding;
  int tap = column / p.from_channels, within = column % p.from_channels;
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) {
    const int64_t at = origin + tap * p.merged.dilation;
    if (tap < p.merged.kernel && at >= 0 && at < p.from.width()) {
      x[i] = static_cast<float>(from[(line * p.from.width() + at) * p.from.channels + within]);
    }
    if (++within == p.from_channels) {
      within = 0;
      ++tap;
    }
  }
  return x;
}

template <class From, class Use>
__device__ void ForEachOctet(const Params& p, Use use) {
  const int64_t size = p.to.pixels() * p.to.channels;
  for (int64_t i = (blockIdx.x * kThreads + threadIdx.x) * Octet::kSize; i < size;
       i += gridDim.x * kThreads * Octet::kSize) {
    use(i, Gather<From>(p, i));
  }
}

template <class From>
__global__ __launch_bounds__(kThreads) void MeasureImageKernel(Params p) {
  __shared__ float scratch[kWarp];
  AwaitEarlierKernels();
  float largest = 0;
  ForEachOctet<From>(p,
                     [&](int64_t, const Octet& x) { largest = Fold(largest, x, LargestFinite{}); });
  largest = ReduceBlock(largest, Largest{}, scratch);
  if (threadIdx.x == 0) p.largest[blockIdx.x] = largest;
}

template <class From>
__global__ __launch_bounds__(kThreads) void RewriteImageKernel(Params p) {
  __shared__ float scratch[kWarp];
  AwaitEarlierKernels();
  float step = 1;
  if (p.step != nullptr) {
    float largest = 0;
    for (int i = threadIdx.x; i < gridDim.x; i += kThreads) largest = fmaxf(largest, p.largest[i]);
    step = PowerOfTwoStep(ReduceBlock(largest, Largest{}, scratch), kLargestValue);
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.step = step;
  }
  const float multiplier = 1 / step;
  ForEachOctet<From>(p, [&](int64_t index, const Octet& x) {
    reinterpret_cast<uint4*>(p.to.data)[index / Octet::kSize] =
        p.to.dtype == DType::kF16 ? Pack<F16>(x * multiplier) : Pack<BF16>(x);
  });
}

}  // namespace

absl::StatusOr<RewrittenImage> Rewrite(const ConvStep& step, const Activation& activation,
                                       DType dtype, bool merge_taps, Workspace& workspace,
                                       const Queue& queue) {
  const Convolution& convolution = step.convolution;
  Params p{.from = step.in,
           .to = step.in,
           .activation = activation,
           .merged = merge_taps ? convolution.axes[2] : ConvAxis{},
           .from_channels = static_cast<int>(convolution.inputs / convolution.groups),
           .to_channels = static_cast<int>(
               ReadableChannels(merge_taps ? WithMergedTaps(convolution) : convolution))};
  p.to.dtype = dtype;
  p.to.size[2] = p.merged.OutSize(p.from.width());
  p.to.channels = convolution.groups * p.to_channels;
  ABSL_ASSIGN_OR_RETURN(p.to.data, workspace.Allocate(p.to.bytes()));

  const int64_t blocks = std::min<int64_t>(CeilDiv(p.to.bytes(), kThreads * sizeof(uint4)),
                                           kBlocksPerMultiprocessor * queue.multiprocessors);
  const Grid grid{dim3(blocks), kThreads};
  const auto [measure, rewrite] = WithType(p.from.dtype, []<class From>(From) {
    return std::pair(&MeasureImageKernel<From>, &RewriteImageKernel<From>);
  });
  if (dtype == DType::kF16 && p.from.dtype != dtype) {
    ABSL_ASSIGN_OR_RETURN(p.largest, workspace.NewArray<float>(blocks));
    ABSL_ASSIGN_OR_RETURN(p.step, workspace.NewArray<float>(1));
    ABSL_RETURN_IF_ERROR(Launch(measure, grid, queue, p));
  }
  ABSL_RETURN_IF_ERROR(Launch(rewrite, grid, queue, p));
  return RewrittenImage{p.to, p.step};
}

}  // namespace ternd::cuda::conv
