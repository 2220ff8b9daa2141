#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/core/image_steps.h"
#include "kernels/cpu/context.h"

// 3x3 convolution in a quarter of the multiplications: 36 products in kInt16, one for each point of
// simd/winograd.h, of tiles by inputs with inputs by outputs.
namespace ternd::cpu::winograd {

bool Takes(const Convolution& convolution);

// Whether the image repays packing a filter for it alone.
bool RepaysPacking(const Image& out);

int64_t FilterBytes(const Convolution& convolution);

// These two return false if a value was not finite, or too far from 1 to be encoded accurately.
absl::StatusOr<bool> PackFilter(Context& context, const Convolution& convolution,
                                const Matrix& weight, std::byte* filter);
absl::StatusOr<bool> Convolve(Context& context, const ConvStep& step, const std::byte* filter);

}  // namespace ternd::cpu::winograd
