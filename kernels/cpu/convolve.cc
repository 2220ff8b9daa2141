#include "kernels/cpu/convolve.h"

#include "absl/status/status_macros.h"
#include "kernels/cpu/conv_depthwise.h"
#include "kernels/cpu/conv_direct.h"
#include "kernels/cpu/conv_winograd.h"
#include "kernels/cpu/simd/multiply.h"

namespace ternd::cpu {
namespace {

// BF16 is too coarse for an input that came with more bits.
DType OperandType(DType input) {
  return input == DType::kBF16 && NativeDotProducts().bf16 ? DType::kBF16 : DType::kF32;
}

// AMX has no INT16, and is more than four times as fast as vectors.
bool PrefersWinograd(const Convolution& convolution, DType operands) {
  return winograd::Takes(convolution) && (operands != DType::kBF16 || !NativeDotProducts().amx);
}

// Returns false if the step must be done another way.
absl::StatusOr<bool> TryWinograd(Context& context, const ConvStep& step) {
  const Workspace::Scope scope(context.workspace);
  ABSL_ASSIGN_OR_RETURN(std::byte* const filter,
                        context.workspace.Allocate(winograd::FilterBytes(step.convolution)));
  ABSL_ASSIGN_OR_RETURN(const bool packed,
                        winograd::PackFilter(context, step.convolution, step.weight, filter));
  if (!packed) return false;
  const bool overflowed = context.overflowed;
  ABSL_ASSIGN_OR_RETURN(const bool done, winograd::Convolve(context, step, filter));
  if (!done) context.overflowed = overflowed;
  return done;
}

absl::Status ConvolveWithWeight(Context& context, const ConvStep& step) {
  const Convolution& convolution = step.convolution;
  if (depthwise::Takes(convolution)) return depthwise::Convolve(context, step);
  const DType operands = OperandType(step.in.dtype);
  if (PrefersWinograd(convolution, operands) && winograd::RepaysPacking(step.out)) {
    ABSL_ASSIGN_OR_RETURN(const bool done, TryWinograd(context, step));
    if (done) return absl::OkStatus();
  }
  const Workspace::Scope scope(context.workspace);
  ABSL_ASSIGN_OR_RETURN(std::byte* const filter,
                        context.workspace.Allocate(direct::FilterBytes(convolution, operands)));
  ABSL_RETURN_IF_ERROR(direct::PackFilter(context, convolution, step.weight, operands, filter));
  return direct::Convolve(context, step, operands, filter);
}

}  // namespace

int64_t FilterBytes(const Convolution& convolution) {
  return winograd::Takes(convolution) ? winograd::FilterBytes(convolution)
                                      : direct::FilterBytes(convolution, DType::kF32);
}

absl::Status PackFilter(Context& context, const Convolution& convolution, const Matrix& weight,
                        std::byte* filter) {
  return winograd::Takes(convolution)
             ? winograd::PackFilter(context, convolution, weight, filter).status()
             : direct::PackFilter(context, convolution, weight, DType::kF32, filter);
}

absl::Status Convolve(Context& context, const ConvStep& step) {
  if (step.filter == nullptr) return ConvolveWithWeight(context, step);
  return winograd::Takes(step.convolution)
             ? winograd::Convolve(context, step, step.filter).status()
             : direct::Convolve(context, step, DType::kF32, step.filter);
}

}  // namespace ternd::cpu
