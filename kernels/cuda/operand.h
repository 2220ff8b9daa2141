#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "kernels/core/steps.h"
#include "kernels/cuda/runtime.h"

// An Operand on the GPU is a matrix of
//   - BF16, as it came, with no scales;
//   - F16 or BF16, with power-of-two scales that hold each row's L2 norm under kScaledOperandNorm;
//   or
//   - in fast mode, dense int8 as ops/rotation.h defines, whatever `values.dtype` says.
namespace ternd::cuda {

// A row must fit the registers of one block.
inline constexpr int kMaxOperandColumns = 32768;

// Times WeightView::kPackedRowNorm this is 2^15, so no dot product can overflow F16.
inline constexpr float kScaledOperandNorm = 256;

// Where to write a dense operand.
struct OperandTarget {
  Matrix values;
  float* scales;
  Precision precision;
};

absl::Status LaunchEncode(const Matrix& x, const OperandTarget& target, const Queue& queue);
absl::Status LaunchNormModulate(const NormModulateStep& step, const OperandTarget& target,
                                const Queue& queue);

}  // namespace ternd::cuda
