#include <algorithm>
#include <limits>

#include "kernels/cuda/conv/direct.h"
#include "kernels/cuda/numbers.cuh"

namespace ternd::cuda::conv {
namespace {

constexpr int kThreads = 256;

struct Params {
  ConvStep step;
  float*
      weights;  // [taps, inputs / groups, outputs], with zeros to fill the last octet of outputs.
  int64_t octets;  // Of outputs.
  int* f16_overflow;
};

Grid GridFor(int64_t items, const Queue& queue) {
  return {dim3(std::min<int64_t>(CeilDiv(items, kThreads), 64 * queue.multiprocessors)), kThreads};
}

template <class Index, class Use>
__device__ void ForEachItem(int64_t items, Use use) {
  for (Index i = blockIdx.x * kThreads + threadIdx.x; i < items; i += gridDim.x * kThreads) use(i);
}

__global__ void TransposeWeightKernel(Params p) {
  AwaitEarlierKernels();
  const Matrix& weight = p.step.weight;
  const int64_t outputs = p.octets * Octet::kSize;
  ForEachItem<int64_t>(weight.columns * outputs, [&](int64_t i) {
    p.weights[i] = i % outputs >= weight.rows ? 0 : WithType(weight.dtype, [&]<class T>(T) {
      return static_cast<float>(*reinterpret_cast<const T*>(weight.At(i % outputs, i / outputs)));
    });
  });
}

// Calls `use(tap, pixel)` for each tap of an output pixel that falls inside the input.
template <class Index, class Use>
__device__ void ForEachTap(const ConvStep& step, Index pixel, Use use) {
  struct Walk {
    Index first, taps, dilation, size;
    __device__ Index At(Index tap) const { return first + tap * dilation; }
    __device__ bool Inside(Index tap) const { return At(tap) >= 0 && At(tap) < size; }
  } walks[kImageAxes];
#pragma unroll
  for (int i = kImageAxes - 1; i >= 0; --i) {
    const ConvAxis& axis = step.convolution.axes[i];
    const Index size = step.out.size[i];
    walks[i] = {Index(pixel % size * axis.stride - axis.padding), Index(axis.kernel),
                Index(axis.dilation), Index(step.in.size[i])};
    pixel /= size;
  }
  const Walk depth = walks[0], height = walks[1], width = walks[2];
  for (Index z = 0; z < depth.taps; ++z) {
    for (Index y = 0; y < height.taps; ++y) {
      if (!depth.Inside(z) || !height.Inside(y)) continue;
      const Index line = (pixel * depth.size + depth.At(z)) * height.size + height.At(y);
      for (Index x = 0; x < width.taps; ++x) {
        if (!width.Inside(x)) continue;
        use((z * height.taps + y) * width.taps + x, line * width.size + width.At(x));
      }
    }
  }
}

// A thread sums eight adjacent outputs of one pixel.
template <class T, class Index, bool kDepthwise>
__global__ __launch_bounds__(kThreads) void DirectConvKernel(const __grid_constant__ Params p) {
  AwaitEarlierKernels();
  const ConvStep& step = p.step;
  const Index octets = p.octets, inputs = step.in.channels, outputs = step.out.channels;
  const Index groups = step.convolution.groups;
  const Index group_inputs = kDepthwise ? 1 : inputs / groups;
  ForEachItem<Index>(step.out.pixels() * octets, [&](Index item) {
    const Index pixel = item / octets, first = item % octets * Octet::kSize;
    Index first_inputs[Octet::kSize];
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      first_inputs[i] = min(first + i, outputs - 1) / (outputs / groups) * group_inputs;
    }
    Octet sum = step.bias != nullptr ? LoadUpTo(step.bias + first, outputs - first) : Octet{};
    ForEachTap(step, pixel, [&](Index tap, Index under) {
      const T* const from = reinterpret_cast<const T*>(step.in.data) + under * inputs;
      for (Index input = 0; input < group_inputs; ++input) {
        Octet x;
        if constexpr (kDepthwise) {
          x = LoadOctet(from + first);
        } else {
#pragma unroll
          for (int i = 0; i < Octet::kSize; ++i)
            x[i] = static_cast<float>(from[first_inputs[i] + input]);
        }
        sum = sum + x * LoadOctet(p.weights + (tap * group_inputs + input) * octets * Octet::kSize +
                                  first);
      }
    });
    WithType(step.out.dtype, [&]<class Out>(Out) {
      StoreUpTo(reinterpret_cast<Out*>(step.out.data) + pixel * outputs + first, outputs - first,
                sum, p.f16_overflow);
    });
  });
}

}  // namespace

absl::Status LaunchDirect(const ConvStep& step, Workspace& workspace, const Queue& queue) {
  const Convolution& convolution = step.convolution;
  Params p{step, nullptr, CeilDiv(convolution.outputs, Octet::kSize), queue.f16_overflow};
  const int64_t weights = step.weight.columns * p.octets * Octet::kSize;
  ABSL_ASSIGN_OR_RETURN(p.weights, workspace.NewArray<float>(weights));
  ABSL_RETURN_IF_ERROR(Launch(TransposeWeightKernel, GridFor(weights, queue), queue, p));

  // Indices take most of the instructions, so they are narrow wherever they can be.
  const bool narrow =
      std::max({step.in.bytes(), step.out.bytes(), weights}) < std::numeric_limits<int>::max();
  const bool depthwise = convolution.groups == convolution.inputs &&
                         convolution.groups == convolution.outputs &&
                         convolution.groups % Octet::kSize == 0;
  const auto kernel = WithType(step.in.dtype, [&]<class T>(T) {
    if (!narrow) return &DirectConvKernel<T, int64_t, false>;
    return depthwise ? &DirectConvKernel<T, int, true> : &DirectConvKernel<T, int, false>;
  });
  return Launch(kernel, GridFor(step.out.pixels() * p.octets, queue), queue, p);
}

}  // namespace ternd::cuda::conv
