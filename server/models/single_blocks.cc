#include "server/models/single_blocks.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {

absl::Status SingleBlocksOp::Validate() const {
  ABSL_RETURN_IF_ERROR(ValidateStream(h.shape, num_heads, eps, cos.shape, sin.shape));
  const int64_t width = h.shape[1];
  ABSL_RETURN_IF_ERROR(ExpectShape("shift", shift.shape, {width}, "[width]"));
  ABSL_RETURN_IF_ERROR(ExpectShape("scale", scale.shape, {width}, "[width]"));
  ABSL_RETURN_IF_ERROR(ExpectShape("gate", gate.shape, {width}, "[width]"));
  for (size_t i = 0; i < blocks.size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        ValidateBlock(blocks[i], absl::StrFormat("blocks[%d]", i), width, width / num_heads));
  }
  return absl::OkStatus();
}

absl::Status SingleBlocksOp::CheckSupport(const DeviceInfo& device) const {
  return CheckBlockSupport(device, blocks, {});
}

Precision SingleBlocksOp::ChoosePrecision(const Device& device, Precision wanted) {
  const BlockPrecision chosen =
      ChooseBlockPrecision(device, wanted, h.shape[0], h.shape[1] / num_heads, blocks, {});
  precision = chosen.attention;
  return chosen.weights;
}

absl::StatusOr<Tensor> SingleBlocksOp::Run(Backend& backend) const {
  if (h.bytes() == 0 || blocks.empty()) return backend.As(out_dtype, h);
  SingleBlocksOp wide = *this;
  for (Tensor* tensor : {&wide.h, &wide.shift, &wide.scale, &wide.gate, &wide.cos, &wide.sin}) {
    ABSL_ASSIGN_OR_RETURN(*tensor, backend.As(DType::kF32, *tensor));
  }
  const BlockStream stream{wide.h.AsMatrix(), num_heads,         eps,
                           wide.cos.floats(), wide.sin.floats(), precision};
  const Modulation modulation{wide.shift.floats(), wide.scale.floats(), wide.gate.floats()};
  for (const SingleBlock& block : blocks) {
    ABSL_RETURN_IF_ERROR(stream.Run(backend, block, modulation));
  }
  return backend.As(out_dtype, wide.h);
}

}  // namespace ternd
