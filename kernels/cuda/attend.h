#pragma once

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda {

// Queues any attention step: picks the kernel, and first copies what it cannot read as it is.
absl::Status Attend(const AttendStep& step, Workspace& workspace, const Queue& queue);

}  // namespace ternd::cuda
