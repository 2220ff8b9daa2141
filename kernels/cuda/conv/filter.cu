#include "kernels/cuda/conv/filter.h"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/sm90/tensor_map.h"

namespace ternd::cuda::conv {
namespace {

constexpr int kThreads = 256;
constexpr int kChunkOctets = kChunkChannels / Octet::kSize;

// An output's largest weight comes to just below this in F16, which leaves room to add up taps.
constexpr float kLargestWeight = 256;

struct Params {
  FilterLayout layout;
  Matrix weight;
  bool upsample;
  std::byte* filter;
};

// A thread of the GEMM sums rows g and g + 8 of each 16. They are to be adjacent outputs, which it
// can store together.
__device__ int RowOfOutput(int output) {
  return output / 16 * 16 + output % 16 / 2 + output % 2 * 8;
}

// Eight channels of one tap of a part, from one output's weights.
template <class From>
__device__ Octet LoadTap(const Params& p, const From* weights, int part, int tap, int channel) {
  auto load = [&](int i) {
    return LoadUpTo(weights + i * p.layout.channels + channel, p.layout.channels - channel);
  };
  if (!p.upsample) return load(tap);
  Octet sum{};
  for (int i = 0; i < 9; ++i) {
    if (2 * FoldedTap(part / 2, i / 3) + FoldedTap(part % 2, i % 3) == tap) sum = sum + load(i);
  }
  return sum;
}

// One block for each output of each slab.
template <class From, class Half>
__global__ __launch_bounds__(kThreads) void PackFilterKernel(Params p) {
  __shared__ float scratch[kWarp];
  AwaitEarlierKernels();
  const FilterLayout& layout = p.layout;
  const int slab = blockIdx.x / kSlabOutputs, part = slab / layout.slabs;
  const int output = blockIdx.x % (layout.slabs * kSlabOutputs);
  const bool exists = output < layout.outputs;
  const auto* const weights =
      reinterpret_cast<const From*>(p.weight.At((p.upsample ? 0 : part * layout.outputs) + output));

  float step = 1;
  if (kIsF16<Half> && exists) {
    float largest = 0;
    for (int i = threadIdx.x * Octet::kSize; i < p.weight.columns; i += kThreads * Octet::kSize) {
      largest = Fold(largest, LoadUpTo(weights + i, p.weight.columns - i), LargestFinite{});
    }
    step = PowerOfTwoStep(ReduceBlock(largest, Largest{}, scratch), kLargestWeight);
  }
  if (threadIdx.x == 0)
    reinterpret_cast<float*>(p.filter + layout.steps_offset())[blockIdx.x] = step;

  const int octet = threadIdx.x % kChunkOctets, plane_taps = layout.height * layout.width;
  std::byte* const to = p.filter + layout.SlabOffset(slab) +
                        sm90::Swizzled(RowOfOutput(output % kSlabOutputs), octet * sizeof(uint4));
  for (int block = threadIdx.x / kChunkOctets; block < layout.slab_blocks();
       block += kThreads / kChunkOctets) {
    const int z = block / plane_taps / layout.chunks, chunk = block / plane_taps % layout.chunks;
    const Octet x = exists ? LoadTap(p, weights, part, z * plane_taps + block % plane_taps,
                                     chunk * kChunkChannels + octet * Octet::kSize)
                           : Octet{};
    StoreOctet(reinterpret_cast<Half*>(to + int64_t{block} * kFilterBlockBytes), x * (1 / step));
  }
}

}  // namespace

absl::Status LaunchPackFilter(const Convolution& convolution, const Matrix& weight, DType operands,
                              std::byte* filter, const Queue& queue) {
  const FilterLayout layout(convolution);
  const auto kernel = WithType(weight.dtype, [&]<class From>(From) {
    return operands == DType::kF16 ? &PackFilterKernel<From, F16> : &PackFilterKernel<From, BF16>;
  });
  return Launch(kernel, {dim3(layout.parts * layout.slabs * kSlabOutputs), kThreads}, queue,
                {layout, weight, convolution.upsample, filter});
}

}  // namespace ternd::cuda::conv
