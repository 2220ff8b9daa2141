#pragma once

#include "absl/status/status.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

inline constexpr int kMaxHeadDim = 512;

// Whether attention of this size can run in 8 bits. If not, a fast step runs accurately.
bool HasFastAttention(const AttentionSize& size);

// Backend::Attend(), for the backend that owns `queue`.
absl::Status Attend(const AttendStep& step, Backend& backend, const Queue& queue);

}  // namespace ternd::cuda
