#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"

namespace ternd {

enum class AttentionLayout : uint8_t {
  kBhsd,  // [batch, heads, tokens, head_dim]
  kBshd,  // [batch, tokens, heads, head_dim]
};

// softmax(scale * q k^T) v, in which every query sees every key. With no keys the result is zero.
struct AttentionOp {
  static constexpr int64_t kMaxHeadDim = 512;

  Tensor q, k, v;
  AttentionLayout layout = AttentionLayout::kBhsd;  // Of all three, and of the result.
  std::optional<float> scale;                       // 1 / sqrt(head_dim) if unset.
  DType out_dtype = DType::kF32;
  Precision precision = Precision::kAccurate;

  // Returns InvalidArgument, naming the cause. The tensors need not be placed.
  absl::Status Validate() const;

  // Returns Unimplemented, with the reason, if that device could never run this valid op.
  absl::Status CheckSupport(const DeviceInfo& device) const;

  // Of a valid op.
  absl::StatusOr<Shape> ResultShape() const { return q.shape; }

  // Sets the op up for that device, and returns the precision in which to load its weights and
  // report it: accurate, even when fast is `wanted`, where that serves better.
  Precision ChoosePrecision(const Device& device, Precision wanted);

  // Queues a valid op. The result lies in the backend's workspace.
  absl::StatusOr<Tensor> Run(Backend& backend) const;
};

}  // namespace ternd
