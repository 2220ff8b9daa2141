#pragma once

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/cpu/context.h"

namespace ternd::cpu {

// Backend::Attend(), in memory linear in the number of tokens.
absl::Status Attend(Context& context, const AttendStep& step);

}  // namespace ternd::cpu
