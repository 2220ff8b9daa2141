#include <algorithm>

#include "kernels/cuda/convert.h"
#include "kernels/cuda/numbers.cuh"

namespace ternd::cuda {
namespace {

constexpr int kThreads = 256;

// Blocks go along y over heads, and along x over the tokens of a head.
Grid GridFor(const Heads& x, int64_t threads_per_token, const Queue& queue) {
  const int64_t enough = 16 * queue.multiprocessors;
  const int64_t across_heads = std::min(x.batch * x.heads, enough);
  const int64_t blocks_per_head = CeilDiv(x.tokens * threads_per_token, kThreads);
  return {dim3(std::min(blocks_per_head, CeilDiv(enough, across_heads)), across_heads), kThreads};
}

template <class T>
__device__ T* Address(const Heads& x, int64_t head, int64_t token, int64_t column) {
  return reinterpret_cast<T*>(x.At(head / x.heads, head % x.heads, token)) + column;
}

struct ConvertParams : ConvertArgs {
  int* f16_overflow;
};

template <class From, class To>
__global__ void ConvertKernel(ConvertParams p) {
  const int64_t per_token = CeilDiv(p.to.dim, Octet::kSize);
  AwaitEarlierKernels();
  for (int64_t head = blockIdx.y; head < p.to.batch * p.to.heads; head += gridDim.y) {
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < p.to.tokens * per_token;
         i += gridDim.x * kThreads) {
      const int64_t token = i / per_token, column = i % per_token * Octet::kSize;
      const Octet x =
          LoadUpTo(Address<From>(p.from, head, token, column), p.from.dim - column) * p.sign;
      StoreUpTo(Address<To>(p.to, head, token, column), p.to.dim - column, x, p.f16_overflow);
    }
  }
}

struct NarrowParams : ConvertArgs {
  float* steps;
};

constexpr int kLanesPerToken = 8;

// A token that suits F16 as it is gets the step 1, which attention can skip.
__device__ float StepFor(float largest) {
  constexpr float kLeast = 0x1p-10F, kMost = 0x1p15F;
  if (largest >= kMost) return PowerOfTwoStep(largest, kMost);
  return largest > 0 && largest < kLeast ? PowerOfTwoStep(largest, 1) : 1;
}

__global__ void NarrowKernel(NarrowParams p) {
  constexpr int kBlockTokens = kThreads / kLanesPerToken, kStride = kLanesPerToken * Octet::kSize;
  const int first_column = threadIdx.x % kLanesPerToken * Octet::kSize;
  AwaitEarlierKernels();
  for (int64_t head = blockIdx.y; head < p.to.batch * p.to.heads; head += gridDim.y) {
    const float* from_head = Address<float>(p.from, head, 0, 0);
    F16* to_head = Address<F16>(p.to, head, 0, 0);
    for (int64_t first = blockIdx.x * kBlockTokens; first < p.to.tokens;
         first += gridDim.x * kBlockTokens) {
      const int64_t token = first + threadIdx.x / kLanesPerToken;
      const int columns = token < p.to.tokens ? p.to.dim : 0;
      auto load = [&](int column) {
        return LoadUpTo(from_head + token * p.from.token_stride + column, p.from.dim - column);
      };
      float largest = 0;
      for (int column = first_column; column < columns; column += kStride) {
        largest = Fold(largest, load(column), LargestFinite{});
      }
      const float step = StepFor(ReduceLanes<kLanesPerToken>(largest, Largest{}));
      for (int column = first_column; column < columns; column += kStride) {
        StoreOctet(to_head + token * p.to.token_stride + column, load(column) * (p.sign / step));
        if (column == 0) p.steps[head * p.to.tokens + token] = step;
      }
    }
  }
}

struct FetchParams {
  const uint64_t* from;
  uint64_t* to;
  int64_t words;
};

__global__ void FetchKernel(FetchParams p) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t word = i < p.words ? __ldcv(p.from + i) : 0;
  AwaitEarlierKernels();
  if (i < p.words) p.to[i] = word;
}

}  // namespace

absl::Status LaunchConvert(const ConvertArgs& args, const Queue& queue) {
  const auto kernel = WithType(args.from.dtype, [&]<class From>(From) {
    return WithType(args.to.dtype, []<class To>(To) { return &ConvertKernel<From, To>; });
  });
  return Launch(kernel, GridFor(args.to, CeilDiv(args.to.dim, Octet::kSize), queue), queue,
                {args, queue.f16_overflow});
}

absl::Status LaunchNarrow(const ConvertArgs& args, float* steps, const Queue& queue) {
  return Launch(NarrowKernel, GridFor(args.to, kLanesPerToken, queue), queue, {args, steps});
}

absl::Status LaunchFetch(const void* from, void* to, int64_t bytes, const Queue& queue) {
  const FetchParams p{static_cast<const uint64_t*>(from), static_cast<uint64_t*>(to),
                      bytes / int64_t{sizeof(uint64_t)}};
  return Launch(FetchKernel, {dim3(CeilDiv(p.words, kThreads)), kThreads}, queue, p);
}

}  // namespace ternd::cuda
