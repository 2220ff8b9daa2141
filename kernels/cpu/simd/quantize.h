#pragma once

#include <cstdint>

#include "kernels/cpu/simd/multiply.h"

// Between floats and the integer encodings. Sizes are multiples of 128. A step is what one unit of
// the integers stands for; it is not finite if any value was not.
namespace ternd::cpu {

// Just under the square root of 2^31. By Cauchy and Schwarz, the dot product of two vectors whose
// L2 norms are within this fits 32 bits.
inline constexpr float kInt16Norm = 46000;

// Scales `x` as far as kInt16Norm and 16 bits allow, rounds it, and returns the step. Here
// `size` need only be a multiple of 32.
float QuantizeToInt16(const float* x, int64_t size, Word* out);

// Steps 1 and 2 of ops/rotation.h, in place. Returns the step for QuantizeToInt8().
float Rotate(float* row, int64_t size);

// What is added to the values of A, to make them unsigned.
inline constexpr int kInt8Offset = 128;

// out = round(x / step) + offset, in bytes.
void QuantizeToInt8(const float* x, int64_t size, float step, int offset, Word* out);

// Turns a row of a kInt8 product into floats, in place: (sum - excess) * column step * row step.
// `size` is a multiple of kStripWidth.
void DequantizeSums(float* sums, int64_t size, const int32_t* excess, const float* column_steps,
                    float row_step);

}  // namespace ternd::cpu
