#pragma once

#include "absl/status/status.h"
#include "kernels/core/image_steps.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda::conv {

// Any step that has a `weight`, in F32 and without tensor cores.
absl::Status LaunchDirect(const ConvStep& step, Workspace& workspace, const Queue& queue);

}  // namespace ternd::cuda::conv
