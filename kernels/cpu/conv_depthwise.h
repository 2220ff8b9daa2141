#pragma once

#include "absl/status/status.h"
#include "kernels/core/image_steps.h"
#include "kernels/cpu/context.h"

// Convolution in which each channel is a group. It has no matrix product in it, so vectors run
// across the groups instead.
namespace ternd::cpu::depthwise {

bool Takes(const Convolution& convolution);

// The step has a `weight`.
absl::Status Convolve(Context& context, const ConvStep& step);

}  // namespace ternd::cpu::depthwise
