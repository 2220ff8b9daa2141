#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"
#include "kernels/core/weight.h"
#include "kernels/ops/rotation.h"

namespace ternd {

// x W^T, in the precision in which the weight is resident. The methods are as in AttentionOp.
struct LinearOp {
  Tensor x;       // [..., inputs]
  Weight weight;  // [outputs, inputs]
  DType out_dtype = DType::kF32;

  absl::Status Validate() const;
  Precision ChoosePrecision(const Device& device, Precision wanted) const {
    if (!weight.ternary || weight.columns > kMostFastColumns) return Precision::kAccurate;
    return device.WeightPrecision(wanted, x.AsMatrix().rows);
  }
  absl::Status CheckSupport(const DeviceInfo& device) const { return device.CheckSupport(weight); }
  absl::StatusOr<Shape> ResultShape() const;  // [..., outputs]
  absl::StatusOr<Tensor> Run(Backend& backend) const;
};

}  // namespace ternd
