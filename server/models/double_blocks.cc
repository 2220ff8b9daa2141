#include "server/models/double_blocks.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {

absl::Status DoubleBlocksOp::Validate() const {
  ABSL_RETURN_IF_ERROR(ValidateStream(h.shape, num_heads, eps, cos.shape, sin.shape));
  if (text_tokens < 0 || text_tokens > h.shape[0]) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "text_tokens is %d; it must be from 0 to h's %d tokens", text_tokens, h.shape[0]));
  }
  const int64_t width = h.shape[1];
  const int64_t vectors[] = {DoubleModulation::kVectors, width};
  ABSL_RETURN_IF_ERROR(
      ExpectShape("text_modulation", text_modulation.shape, vectors, "[6, width]"));
  ABSL_RETURN_IF_ERROR(
      ExpectShape("image_modulation", image_modulation.shape, vectors, "[6, width]"));
  for (size_t i = 0; i < blocks.size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        ValidateBlock(blocks[i], absl::StrFormat("blocks[%d]", i), width, width / num_heads));
  }
  return absl::OkStatus();
}

absl::Status DoubleBlocksOp::CheckSupport(const DeviceInfo& device) const {
  return CheckBlockSupport(device, {}, blocks);
}

Precision DoubleBlocksOp::ChoosePrecision(const Device& device, Precision wanted) {
  const BlockPrecision chosen =
      ChooseBlockPrecision(device, wanted, h.shape[0], h.shape[1] / num_heads, {}, blocks);
  precision = chosen.attention;
  return chosen.weights;
}

absl::StatusOr<Tensor> DoubleBlocksOp::Run(Backend& backend) const {
  if (h.bytes() == 0 || blocks.empty()) return backend.As(out_dtype, h);
  DoubleBlocksOp wide = *this;
  for (Tensor* tensor :
       {&wide.h, &wide.text_modulation, &wide.image_modulation, &wide.cos, &wide.sin}) {
    ABSL_ASSIGN_OR_RETURN(*tensor, backend.As(DType::kF32, *tensor));
  }
  const BlockStream stream{wide.h.AsMatrix(), num_heads, eps,        wide.cos.floats(),
                           wide.sin.floats(), precision, text_tokens};
  const auto text = DoubleModulation::At(wide.text_modulation.floats(), h.shape[1]);
  const auto image = DoubleModulation::At(wide.image_modulation.floats(), h.shape[1]);
  for (const DoubleBlock& block : blocks) {
    ABSL_RETURN_IF_ERROR(stream.Run(backend, block, text, image));
  }
  return backend.As(out_dtype, wide.h);
}

}  // namespace ternd
