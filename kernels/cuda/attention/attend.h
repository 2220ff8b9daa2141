#pragma once

#include "absl/status/status.h"
#include "kernels/core/device.h"
#include "kernels/core/steps.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

inline constexpr int kMaxHeadDim = 512;

// Whether attention of this size can run in 8 bits. If not, a fast step runs accurately.
bool HasFastAttention(const AttentionSize& size);

// Backend::Attend(), where `staging` is pinned memory that lasts until the queue is waited for.
absl::Status Attend(const AttendStep& step, Workspace& workspace, Workspace& staging,
                    const Queue& queue);

}  // namespace ternd::cuda
