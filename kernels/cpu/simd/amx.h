#pragma once

#include "kernels/cpu/simd/multiply.h"

// Intel's Advanced Matrix Extensions, which Highway does not cover.
namespace ternd::cpu {

// Whether the processor has them and Linux lets this process use them.
bool AmxIsUsable();

// Multiply(), for kBf16 and kInt8 where AmxIsUsable().
void MultiplyAmx(const Product& product);

}  // namespace ternd::cpu
