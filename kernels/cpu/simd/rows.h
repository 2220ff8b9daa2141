#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/steps.h"
#include "kernels/core/types.h"

// Element-wise maths on one row of F32 values, of any size and alignment.
namespace ternd::cpu {

void Widen(const std::byte* from, DType dtype, int64_t size, float* to);

// Rounds to nearest even. Returns false if a finite value became infinite in F16.
bool Narrow(const float* from, int64_t size, DType dtype, std::byte* to);

// x *= factor.
void Scale(float* x, int64_t size, float factor);

// One token of the step.
void NormModulate(const NormModulateStep& step, int64_t token, float* out);

// One head of one token, in place. `weight` is one of the two in `qk`.
void NormRope(const QkNormRope& qk, const float* weight, int64_t token, float* head);

// gate = silu(gate) * value.
void SwiGlu(float* gate, const float* value, int64_t size);

// stream += gate * x.
void AddGated(const float* x, const float* gate, int64_t size, float* stream);

}  // namespace ternd::cpu
