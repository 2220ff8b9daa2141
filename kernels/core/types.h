#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/core/portable.h"

namespace ternd {

enum class DType : uint8_t { kF32, kF16, kBF16 };

TERND_HOST_DEVICE constexpr int SizeOf(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

constexpr std::string_view Name(DType dtype) {
  if (dtype == DType::kF32) return "F32";
  return dtype == DType::kF16 ? "F16" : "BF16";
}

enum class Precision : uint8_t {
  kAccurate,  // Operands of 16 bits or more, F32 sums.
  kFast,      // 8-bit operands; see ops/rotation.h.
};

constexpr std::string_view Name(Precision precision) {
  return precision == Precision::kFast ? "fast" : "accurate";
}

}  // namespace ternd
