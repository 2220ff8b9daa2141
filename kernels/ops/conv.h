#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"

namespace ternd {

// Convolution over 1, 2 or 3 axes, with channels last and the kernel not flipped. The methods are
// as in AttentionOp.
struct ConvOp {
  // Of a stride, padding or dilation. Far above any real one, and no index can overflow.
  static constexpr int64_t kMaxSpacing = int64_t{1} << 20;

  Tensor x;                    // [batch, sizes..., inputs]
  Tensor weight;               // [outputs, kernel sizes..., inputs / groups]
  std::optional<Tensor> bias;  // [outputs]
  // Each has a value for every axis, one for all, or none for its default: 1, 0 and 1.
  std::vector<int64_t> stride, padding, dilation;
  int64_t groups = 1;
  DType out_dtype = DType::kF32;

  absl::Status Validate() const;
  static absl::Status CheckSupport(const DeviceInfo& /*device*/) { return absl::OkStatus(); }
  absl::StatusOr<Shape> ResultShape() const;  // [batch, sizes..., outputs]
  static Precision ChoosePrecision(const Device& /*device*/, Precision /*wanted*/) {
    return Precision::kAccurate;
  }
  absl::StatusOr<Tensor> Run(Backend& backend) const;
};

}  // namespace ternd
