#pragma once

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/cpu/context.h"

namespace ternd::cpu {

// Whether a sequence has queries, but too few to repay packing its keys and values.
bool HasFewQueries(const AttendStep& step, const Sequence& sequence);

// Backend::Attend() for those sequences alone.
absl::Status AttendFewQueries(Context& context, const AttendStep& step);

}  // namespace ternd::cpu
