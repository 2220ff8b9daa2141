#pragma once

#include "kernels/cuda/attention/args.h"
#include "kernels/cuda/attention/key_bits.cuh"
#include "kernels/cuda/numbers.cuh"

// Writing the rows of attention's result.
namespace ternd::cuda {

template <class T>
__device__ T* ResultRow(const AttentionArgs& args, const AttentionTask& task, int row) {
  const TaskRow at = args.plan.Row(task, row);
  std::byte* first =
      args.step.out.At(task.sequence.batch_entry, at.head, task.sequence.first_query + at.query);
  return reinterpret_cast<T*>(first) + task.first_channel;
}

// A mean of values that fit F16 fits too, though rounded weights can take it a little beyond.
template <class T, int kCount>
__device__ void FitTo(float (&results)[kCount], int* f16_overflow) {
  constexpr float kLargestF16 = 65504;
  if constexpr (kIsF16<T>) {
    float largest = 0;
#pragma unroll
    for (const float x : results) largest = fmaxf(largest, fabsf(x));
    if (largest <= kLargestF16) return;
#pragma unroll
    for (float& x : results) {
      if (fabsf(x) > kLargestF16 && fabsf(x) < 1.001F * kLargestF16) x = copysignf(kLargestF16, x);
      ReportOverflow<T>(x, f16_overflow);
    }
  }
}

// Lane q of a quad gets word q of each lane.
__device__ inline uint4 TransposeInQuad(uint4 x) {
  auto exchange = [](uint32_t& low, uint32_t& high, int step) {
    const bool upper = (Lane() & step) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, step);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(x.x, x.y, 1);
  exchange(x.z, x.w, 1);
  exchange(x.x, x.z, 2);
  exchange(x.y, x.w, 2);
  return x;
}

// Stores the first `channels` of the row that a quad holds. The whole warp calls it.
template <class T, int kCount>
__device__ void StoreQuadRow(T* to, int channels, float (&results)[kCount], int* f16_overflow) {
  const int quad_lane = Lane() % kQuad;
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if (KeyOfBit(i, 0) >= channels) break;
      *reinterpret_cast<float2*>(to + KeyOfBit(i, quad_lane)) = {results[i], results[i + 1]};
    }
  } else {
    FitTo<T>(results, f16_overflow);
    auto pair = [&](int i) { return Pack<T>(results[i], results[i + 1]); };
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const uint4 octet = TransposeInQuad({pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
      const int channel = KeyOfBit(i, 0) + quad_lane * Octet::kSize;
      if (channel < channels) *reinterpret_cast<uint4*>(to + channel) = octet;
    }
  }
}

}  // namespace ternd::cuda
