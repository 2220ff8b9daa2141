#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"
#include "kernels/core/weight.h"

namespace ternd {

// The parameters of one FLUX.2 single-stream block.
struct SingleBlock {
  Weight proj;    // [3 * width + 2 * mlp_width, width]: q, k, v, MLP gate, MLP value.
  Weight out;     // [width, width + mlp_width]: attention, then MLP.
  Tensor norm_q;  // [head_dim]
  Tensor norm_k;  // [head_dim]
};

// A stack of single-stream blocks that share their modulation and rotary tables. Each projection
// runs in the precision in which its weight is resident. The methods are as in AttentionOp.
struct SingleBlocksOp {
  static constexpr int64_t kMaxHeadDim = 256;
  // With fewer keys to average over, attention passes on so much of the error of 8-bit projections
  // that 20 blocks come too near their bound of 5.5%: 5.7% at 65 tokens, 4.8% at 1536.
  static constexpr int64_t kFewestFastTokens = 384;

  Tensor h;  // [tokens, width]
  std::vector<SingleBlock> blocks;
  Tensor shift, scale, gate;  // [width]
  Tensor cos, sin;            // [tokens, head_dim / 2]
  int64_t num_heads = 0;
  float eps = 1e-6F;
  DType out_dtype = DType::kF32;
  Precision precision = Precision::kAccurate;  // Of the attention.

  absl::Status Validate() const;
  absl::Status CheckSupport(const DeviceInfo& device) const;
  Precision ChoosePrecision(const Device& device, Precision wanted);
  absl::StatusOr<Shape> ResultShape() const { return h.shape; }

  // An F32 `h` becomes the residual stream, and is overwritten.
  absl::StatusOr<Tensor> Run(Backend& backend) const;
};

}  // namespace ternd
