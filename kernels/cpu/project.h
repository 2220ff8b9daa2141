#pragma once

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/cpu_weight.h"

namespace ternd::cpu {

// Backend::Project().
absl::Status Project(Context& context, const Operand& x, const CpuWeight& weight,
                     const Epilogue& epilogue);

}  // namespace ternd::cpu
