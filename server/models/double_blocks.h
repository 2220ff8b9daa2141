#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/models/blocks.h"

namespace ternd {

// A stack of double-stream blocks that share their modulation and rotary tables. The methods are as
// in AttentionOp.
struct DoubleBlocksOp {
  Tensor h;  // [tokens, width]: the text's tokens, then the image's.
  int64_t text_tokens = 0;
  std::vector<DoubleBlock> blocks;
  Tensor text_modulation, image_modulation;  // [6, width], as in DoubleModulation.
  Tensor cos, sin;                           // [tokens, head_dim / 2]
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
