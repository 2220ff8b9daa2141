#pragma once

#include <cstdint>

#include "kernels/cpu/simd/multiply.h"

// Intel's Advanced Matrix Extensions, which Highway does not cover.
namespace ternd::cpu {

enum class Amx : uint8_t {
  kAbsent,
  kRefused,  // The processor has them, but Linux does not let this process use them.
  kUsable,
};

Amx AmxState();

// Multiply(), for kBf16 and kInt8 where AMX is usable.
void MultiplyAmx(const Product& product);

}  // namespace ternd::cpu
