#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/core/image_steps.h"
#include "kernels/cpu/context.h"

// Any convolution, as the product of pixels by taps and inputs with those by outputs. The first is
// gathered from the image a small piece at a time. `dtype` is BF16, or else F32 for operands as
// precise as INT16.
namespace ternd::cpu::direct {

int64_t FilterBytes(const Convolution& convolution, DType dtype);

absl::Status PackFilter(Context& context, const Convolution& convolution, const Matrix& weight,
                        DType dtype, std::byte* filter);

absl::Status Convolve(Context& context, const ConvStep& step, DType dtype, const std::byte* filter);

}  // namespace ternd::cpu::direct
