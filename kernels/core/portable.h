#pragma once

// Marks maths that the CPU and the GPU share.
#ifdef __CUDACC__
#define TERND_HOST_DEVICE __host__ __device__
#else
#define TERND_HOST_DEVICE
#endif

namespace ternd {

template <class T, class U>
TERND_HOST_DEVICE constexpr T CeilDiv(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
TERND_HOST_DEVICE constexpr T RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * static_cast<T>(multiple);
}

}  // namespace ternd
