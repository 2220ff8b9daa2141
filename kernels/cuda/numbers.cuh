#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/core/types.h"
#include "kernels/cuda/launch.cuh"

// Conversions, vector loads and stores, and reductions.
namespace ternd::cuda {

using F16 = __half;
using BF16 = __nv_bfloat16;

template <class Half>
inline constexpr bool kIsF16 = std::is_same_v<Half, F16>;

template <class Half>
using Pair = std::conditional_t<kIsF16<Half>, __half2, __nv_bfloat162>;

// Two 16-bit numbers in a register, the first in its low half.
template <class Half>
__device__ uint32_t Pack(float first, float second) {
  if constexpr (kIsF16<Half>) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class Half>
__device__ float2 Unpack(uint32_t pair) {
  if constexpr (kIsF16<Half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// Four numbers within 127 of zero once multiplied, rounded to nearest even, as bytes.
__device__ inline uint32_t PackInt8(float a, float b, float c, float d, float multiplier) {
  // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
  auto rounded = [&](float x) { return __float_as_uint(fmaf(x, multiplier, 12582912.0F)); };
  return __byte_perm(__byte_perm(rounded(a), rounded(b), 0x40),
                     __byte_perm(rounded(c), rounded(d), 0x40), 0x5410);
}

inline constexpr float kLargestFp8 = 448;

// Four numbers in E4M3.
__device__ inline uint32_t PackFp8(float a, float b, float c, float d) {
  return __nv_fp8x4_e4m3(float4{a, b, c, d}).__x;
}

// Eight consecutive values: what one lane moves with a 16-byte access.
struct Octet {
  static constexpr int kSize = 8;
  float values[kSize];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ friend Octet operator*(Octet x, float factor) {
#pragma unroll
    for (float& value : x.values) value *= factor;
    return x;
  }
  __device__ friend Octet operator*(Octet x, const Octet& y) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] *= y[i];
    return x;
  }
  __device__ friend Octet operator+(Octet x, const Octet& y) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] += y[i];
    return x;
  }
  __device__ friend Octet operator-(Octet x, const Octet& y) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] -= y[i];
    return x;
  }
};

template <class Half>
__device__ uint4 Pack(const Octet& x) {
  return {Pack<Half>(x[0], x[1]), Pack<Half>(x[2], x[3]), Pack<Half>(x[4], x[5]),
          Pack<Half>(x[6], x[7])};
}

template <class Half>
__device__ Octet Unpack(uint4 packed) {
  const float2 a = Unpack<Half>(packed.x), b = Unpack<Half>(packed.y);
  const float2 c = Unpack<Half>(packed.z), d = Unpack<Half>(packed.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

__device__ inline uint2 PackInt8(const Octet& x, float multiplier) {
  return {PackInt8(x[0], x[1], x[2], x[3], multiplier),
          PackInt8(x[4], x[5], x[6], x[7], multiplier)};
}

// `from` is aligned to 16 bytes.
template <class T>
__device__ Octet LoadOctet(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    const float4 a = reinterpret_cast<const float4*>(from)[0];
    const float4 b = reinterpret_cast<const float4*>(from)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  } else {
    return Unpack<T>(*reinterpret_cast<const uint4*>(from));
  }
}

template <class T>
__device__ void StoreOctet(T* to, const Octet& x) {
  if constexpr (std::is_same_v<T, float>) {
    reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
    reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
  } else {
    *reinterpret_cast<uint4*>(to) = Pack<T>(x);
  }
}

// Calls `use` with a value of the C++ type that stands for `dtype`.
#pragma nv_exec_check_disable
template <class Use>
__host__ __device__ auto WithType(DType dtype, Use use) {
  if (dtype == DType::kF32) return use(float{});
  if (dtype == DType::kF16) return use(F16{});
  return use(BF16{});
}

template <class T>
__device__ void ReportOverflow(float result, int* f16_overflow) {
  constexpr float kRoundsToInfinity = 65520.0F;
  if constexpr (kIsF16<T>) {
    if (fabsf(result) >= kRoundsToInfinity && isfinite(result)) *f16_overflow = 1;
  }
}

__device__ inline bool IsWholeOctet(const void* at, int64_t count) {
  return count >= Octet::kSize && reinterpret_cast<uintptr_t>(at) % 16 == 0;
}

// Loads up to `count` values from any address, and zeros after them.
template <class T>
__device__ Octet LoadUpTo(const T* from, int64_t count) {
  if (IsWholeOctet(from, count)) return LoadOctet(from);
  Octet x;
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) x[i] = i < count ? static_cast<float>(from[i]) : 0;
  return x;
}

// Stores up to `count` values of a result at any address.
template <class T>
__device__ void StoreUpTo(T* to, int64_t count, const Octet& x, int* f16_overflow) {
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) {
    if (i < count) ReportOverflow<T>(x[i], f16_overflow);
  }
  if (IsWholeOctet(to, count)) return StoreOctet(to, x);
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) {
    if (i < count) to[i] = static_cast<T>(x[i]);
  }
}

// Finds whether any of some 16-bit numbers is infinite or NaN.
template <class Half>
class FiniteCheck {
 public:
  __device__ FiniteCheck& Add(uint4 octet) {
    for (const uint32_t pair : {octet.x, octet.y, octet.z, octet.w}) {
      zeros_ = __hfma2(reinterpret_cast<const Pair<Half>&>(pair), Pair<Half>{}, zeros_);
    }
    return *this;
  }

  __device__ bool Passed() const { return __hbeq2(zeros_, zeros_); }

 private:
  Pair<Half> zeros_ = {};
};

__device__ inline float LargestOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Reducers. ReduceBlock() takes those for which 0 changes nothing.
struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
// Keeps a NaN, so that a scale made from the result passes it on.
struct LargestMagnitude {
  __device__ float operator()(float largest, float x) const {
    return LargestOrNan(largest, fabsf(x));
  }
};
struct LargestFinite {
  __device__ float operator()(float largest, float x) const {
    return isfinite(x) ? fmaxf(largest, fabsf(x)) : largest;
  }
};

template <class Reducer>
__device__ float Fold(float result, const Octet& x, Reducer reduce) {
#pragma unroll
  for (const float value : x.values) result = reduce(result, value);
  return result;
}

// Over each run of kLanes lanes; all of them get the result.
template <int kLanes, class T, class Reducer>
__device__ T ReduceLanes(T x, Reducer reduce) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x = reduce(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// Over the block; every thread gets the result. Each use needs a `scratch` of its own.
template <class Reducer>
__device__ float ReduceBlock(float x, Reducer reduce, float (&scratch)[kWarp]) {
  x = ReduceLanes<kWarp>(x, reduce);
  if (Lane() == 0) scratch[threadIdx.x / kWarp] = x;
  __syncthreads();
  return ReduceLanes<kWarp>(Lane() < blockDim.x / kWarp ? scratch[Lane()] : 0, reduce);
}

inline constexpr float kSmallestStep = 0x1p-126F;

// The power of two by which to divide so that `magnitude` falls in [limit / 2, limit), where
// `limit` is a power of two. Dividing by it is exact, and it and its inverse are normal.
__device__ inline float PowerOfTwoStep(float magnitude, float limit) {
  const float floor = __uint_as_float(__float_as_uint(magnitude) & 0x7f800000);
  return fminf(fmaxf(floor * (2 / limit), kSmallestStep), 1 / kSmallestStep);
}

// The step that takes `magnitude` to `limit`, held where its inverse is finite. Keeps a NaN.
__device__ inline float ExactStep(float magnitude, float limit) {
  return LargestMagnitude{}(kSmallestStep, magnitude * (1 / limit));
}

inline constexpr float kLog2E = 1.442695041F;

// Each is one instruction, good to a few units in the last place, or for Tanh() to 11 bits.
__device__ inline float Inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float SiluOfTwice(float half) { return fmaf(half, Tanh(half), half); }

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace ternd::cuda
