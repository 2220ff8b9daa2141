#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/core/image_steps.h"
#include "kernels/cpu/context.h"

// The convolution steps, each of which picks an algorithm.
namespace ternd::cpu {

int64_t FilterBytes(const Convolution& convolution);

absl::Status PackFilter(Context& context, const Convolution& convolution, const Matrix& weight,
                        std::byte* filter);

absl::Status Convolve(Context& context, const ConvStep& step);

}  // namespace ternd::cpu
