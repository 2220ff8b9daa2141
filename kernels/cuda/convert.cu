#include <algorithm>

#include "kernels/cuda/convert.h"
#include "kernels/cuda/numbers.cuh"

namespace ternd::cuda {
namespace {

constexpr int kThreads = 256;

// Blocks go along y over heads, and along x over the octets of a head.
Grid GridFor(const Heads& x, const Queue& queue) {
  const int64_t enough = 16 * queue.multiprocessors;
  const int64_t across_heads = std::min(x.batch * x.heads, enough);
  const int64_t octets = x.tokens * CeilDiv(x.dim, Octet::kSize);
  return {dim3(std::min(CeilDiv(octets, kThreads), CeilDiv(enough, across_heads)), across_heads),
          kThreads};
}

// Calls `use(token, first_column)` for this thread's octets of one head.
template <class Use>
__device__ void ForEachOctet(const Heads& x, Use use) {
  const int64_t per_token = CeilDiv(x.dim, Octet::kSize);
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < x.tokens * per_token;
       i += gridDim.x * kThreads) {
    use(i / per_token, i % per_token * Octet::kSize);
  }
}

template <class T>
__device__ T* Address(const Heads& x, int64_t head, int64_t token, int64_t column) {
  return reinterpret_cast<T*>(x.At(head / x.heads, head % x.heads, token)) + column;
}

__device__ float* StepOf(const F16Steps& steps, const Heads& x, int64_t head, int64_t token) {
  return steps.data + (steps.per_token ? head * x.tokens + token : head);
}

struct ConvertParams : ConvertArgs {
  int* f16_overflow;
};

template <class From, class To>
__global__ void ConvertKernel(ConvertParams p) {
  AwaitEarlierKernels();
  for (int64_t head = blockIdx.y; head < p.to.batch * p.to.heads; head += gridDim.y) {
    ForEachOctet(p.to, [&](int64_t token, int64_t column) {
      const float multiplier =
          p.steps.data != nullptr ? p.sign / *StepOf(p.steps, p.to, head, token) : p.sign;
      const Octet x =
          LoadUpTo(Address<From>(p.from, head, token, column), p.from.dim - column) * multiplier;
      StoreUpTo(Address<To>(p.to, head, token, column), p.to.dim - column, x, p.f16_overflow);
    });
  }
}

struct StepsParams {
  Heads x;
  F16Steps steps;
};

__global__ void F16StepsKernel(StepsParams p) {
  constexpr float kLimit = 0x1p15F;
  AwaitEarlierKernels();
  for (int64_t head = blockIdx.y; head < p.x.batch * p.x.heads; head += gridDim.y) {
    // Positive floats order as their bits do.
    auto raise = [&](int64_t token, float magnitude) {
      atomicMax(reinterpret_cast<unsigned*>(StepOf(p.steps, p.x, head, token)),
                __float_as_uint(PowerOfTwoStep(magnitude, kLimit)));
    };
    float largest = 0;
    ForEachOctet(p.x, [&](int64_t token, int64_t column) {
      const Octet x = LoadUpTo(Address<float>(p.x, head, token, column), p.x.dim - column);
      largest = Fold(p.steps.per_token ? 0 : largest, x, LargestFinite{});
      if (p.steps.per_token) raise(token, largest);
    });
    if (p.steps.per_token) continue;
    largest = ReduceLanes<kWarp>(largest, Largest{});
    if (Lane() == 0) raise(0, largest);
  }
}

}  // namespace

absl::Status LaunchConvert(const ConvertArgs& args, const Queue& queue) {
  const auto kernel = WithType(args.from.dtype, [&]<class From>(From) {
    return WithType(args.to.dtype, []<class To>(To) { return &ConvertKernel<From, To>; });
  });
  return Launch(kernel, GridFor(args.to, queue), queue, {args, queue.f16_overflow});
}

absl::Status LaunchF16Steps(const Heads& x, const F16Steps& steps, const Queue& queue) {
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaMemsetAsync(steps.data, 0, steps.Count(x) * sizeof(float), queue.stream)));
  return Launch(F16StepsKernel, GridFor(x, queue), queue, {x, steps});
}

}  // namespace ternd::cuda
