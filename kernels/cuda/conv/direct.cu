#include <algorithm>
#include <limits>

#include "kernels/cuda/conv/direct.h"
#include "kernels/cuda/numbers.cuh"

namespace ternd::cuda::conv {
namespace {

constexpr int kThreads = 128;

// A thread sums eight adjacent outputs of this many pixels of a line, which share their weights.
constexpr int kRunPixels = 4;

struct Params {
  ConvStep step;
  float*
      weights;  // [taps, inputs / groups, outputs], with zeros to fill the last octet of outputs.
  int64_t octets;  // Of outputs.
  int64_t runs;    // In a line.
  int* f16_overflow;

  TERND_HOST_DEVICE int64_t items() const {
    return step.out.batch * step.out.size[0] * step.out.height() * runs * octets;
  }
};

Grid GridFor(int64_t items, const Queue& queue) {
  return {dim3(std::min<int64_t>(CeilDiv(items, kThreads), 256 * queue.multiprocessors)), kThreads};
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

// The inputs under the taps of one output, along one axis.
template <class Index>
struct Taps {
  __device__ Taps(const ConvStep& step, int axis, Index output)
      : count(step.convolution.axes[axis].kernel),
        stride(step.convolution.axes[axis].stride),
        dilation(step.convolution.axes[axis].dilation),
        first(output * stride - static_cast<Index>(step.convolution.axes[axis].padding)),
        size(step.in.size[axis]) {}

  __device__ Index At(Index tap) const { return first + tap * dilation; }
  __device__ bool Inside(Index at) const {
    return static_cast<std::make_unsigned_t<Index>>(at) < size;
  }

  Index count, stride, dilation, first, size;
};

// Calls `use(tap, first_pixel)` for each line of the input that a line of the result sees, with the
// first of its taps.
template <class Index, class Use>
__device__ void ForEachLine(const ConvStep& step, Index line, Use use) {
  const Index out_height = step.out.height(), out_depth = step.out.size[0];
  const Index width = step.in.width(), line_taps = step.convolution.axes[2].kernel;
  const Index plane = line / out_height, entry = plane / out_depth;
  const Taps<Index> depth(step, 0, plane % out_depth), height(step, 1, line % out_height);
#pragma unroll 1
  for (Index z = 0; z < depth.count; ++z) {
#pragma unroll 1
    for (Index y = 0; y < height.count; ++y) {
      if (!depth.Inside(depth.At(z)) || !height.Inside(height.At(y))) continue;
      use((z * height.count + y) * line_taps,
          ((entry * depth.size + depth.At(z)) * height.size + height.At(y)) * width);
    }
  }
}

// One thread's results.
template <class T, class Index, bool kDepthwise>
class RunSums {
 public:
  __device__ RunSums(const Params& p, Index first_output) : p_(p), first_(first_output) {
    const Index group_outputs = outputs_ / static_cast<Index>(p.step.convolution.groups);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      first_inputs_[i] = min(first_ + i, outputs_ - 1) / group_outputs * group_inputs_;
    }
    const float* const bias = p.step.bias;
    sums_[0] = bias != nullptr ? LoadUpTo(bias + first_, outputs_ - first_) : Octet{};
#pragma unroll
    for (Octet& sum : sums_) sum = sums_[0];
  }

  __device__ void AddLine(Index first_tap, Index first_pixel, const Taps<Index>& taps) {
    const Index stride = p_.octets * Octet::kSize;
    const float* weights = p_.weights + first_tap * group_inputs_ * stride + first_;
    const T* const line = reinterpret_cast<const T*>(p_.step.in.data) + first_pixel * inputs_;
#pragma unroll 1
    for (Index tap = 0; tap < taps.count; ++tap) {
#pragma unroll 1
      for (Index input = 0; input < group_inputs_; ++input, weights += stride) {
        const Octet weight = LoadOctet(weights);
        Octet x[kRunPixels];
#pragma unroll
        for (int i = 0; i < kRunPixels; ++i) {
          const Index at = taps.At(tap) + i * taps.stride;
          x[i] = Load(line + (taps.Inside(at) ? at : 0) * inputs_ + input, taps.Inside(at));
        }
#pragma unroll
        for (int i = 0; i < kRunPixels; ++i) sums_[i] = sums_[i] + x[i] * weight;
      }
    }
  }

  __device__ void Store(Index first_pixel, Index pixels) const {
    WithType(p_.step.out.dtype, [&]<class Out>(Out) {
      Out* const to = reinterpret_cast<Out*>(p_.step.out.data) + first_pixel * outputs_ + first_;
#pragma unroll
      for (int i = 0; i < kRunPixels; ++i) {
        if (i < pixels) StoreUpTo(to + i * outputs_, outputs_ - first_, sums_[i], p_.f16_overflow);
      }
    });
  }

 private:
  __device__ Octet Load(const T* from, bool inside) const {
    if constexpr (kDepthwise && sizeof(T) == 2) {
      return Unpack<T>(inside ? *reinterpret_cast<const uint4*>(from + first_) : uint4{});
    } else if constexpr (kDepthwise) {
      return inside ? LoadOctet(from + first_) : Octet{};
    } else {
      Octet x;
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i) {
        const auto value = static_cast<float>(from[first_inputs_[i]]);
        x[i] = inside ? value : 0;
      }
      return x;
    }
  }

  const Params& p_;
  const Index first_, inputs_ = p_.step.in.channels, outputs_ = p_.step.out.channels;
  const Index group_inputs_ =
      kDepthwise ? 1 : inputs_ / static_cast<Index>(p_.step.convolution.groups);
  Index first_inputs_[Octet::kSize];  // Of each output's group.
  Octet sums_[kRunPixels];
};

template <class T, class Index, bool kDepthwise>
__global__ __launch_bounds__(kThreads) void DirectConvKernel(const __grid_constant__ Params p) {
  AwaitEarlierKernels();
  const Index octets = p.octets, runs = p.runs, width = p.step.out.width();
  ForEachItem<Index>(p.items(), [&](Index item) {
    const Index run = item / octets, line = run / runs, x = run % runs * kRunPixels;
    const Taps<Index> taps(p.step, 2, x);
    RunSums<T, Index, kDepthwise> sums(p, item % octets * Octet::kSize);
    ForEachLine(p.step, line, [&](Index tap, Index pixel) { sums.AddLine(tap, pixel, taps); });
    sums.Store(line * width + x, width - x);
  });
}

}  // namespace

absl::Status LaunchDirect(const ConvStep& step, Workspace& workspace, const Queue& queue) {
  const Convolution& convolution = step.convolution;
  Params p{step, nullptr, CeilDiv(convolution.outputs, Octet::kSize),
           CeilDiv(step.out.width(), kRunPixels), queue.f16_overflow};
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
  return Launch(kernel, GridFor(p.items(), queue), queue, p);
}

}  // namespace ternd::cuda::conv
