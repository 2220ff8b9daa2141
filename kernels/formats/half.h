#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/core/types.h"

// Single numbers of 16 bits, on the host.
namespace ternd {

inline float FromF16(uint16_t bits) { return static_cast<float>(std::bit_cast<_Float16>(bits)); }
inline float FromBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest even.
inline uint16_t ToF16(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }

// Element `index` of an array that may lie at any address.
template <class T>
T LoadUnaligned(const uint8_t* array, int64_t index = 0) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

inline float LoadFloat(DType dtype, const uint8_t* array, int64_t index) {
  if (dtype == DType::kF32) return LoadUnaligned<float>(array, index);
  const auto bits = LoadUnaligned<uint16_t>(array, index);
  return dtype == DType::kF16 ? FromF16(bits) : FromBf16(bits);
}

}  // namespace ternd
