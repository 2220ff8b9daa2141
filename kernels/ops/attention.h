#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"
#include "kernels/ops/qkv.h"
#include "kernels/ops/sequences.h"

namespace ternd {

// One byte for each element, of which a zero hides that key from that query.
struct AttentionMask {
  Shape shape;  // Broadcasts to [batch, heads, queries, keys], whatever the layout.
  absl::Cord bytes;
  const std::byte* data =
      nullptr;  // Where the backend has them. If nowhere, each run uploads them.
};

// softmax(scale * q k^T) v, over the keys that no option hides. A query that sees none gets zeros.
// k and v may have fewer heads than q, and v another head_dim, which is then the result's.
struct AttentionOp {
  static constexpr int64_t kMaxHeadDim = Qkv::kMaxHeadDim;

  Tensor q, k, v;
  AttentionLayout layout = AttentionLayout::kBhsd;  // Of all three, and of the result.
  std::optional<float> scale;                       // 1 / sqrt(head_dim) if unset.
  DType out_dtype = DType::kF32;
  Precision precision = Precision::kAccurate;

  Causal causal = Causal::kNone;
  bool equal_lengths = false;  // The caller chose no alignment, so none may be needed.
  std::optional<AttentionMask> mask;
  // A jagged batch is [tokens, heads, head_dim], whatever the layout, and takes no mask.
  SequenceBounds sequences;

  // Returns InvalidArgument, naming the cause. The tensors need not be placed.
  absl::Status Validate() const;

  // Returns Unimplemented, with the reason, if that device could never run this valid op.
  absl::Status CheckSupport(const DeviceInfo& device) const;

  // Of a valid op.
  absl::StatusOr<Shape> ResultShape() const;

  // Sets the op up for that device, and returns the precision in which to load its weights and
  // report it: accurate, even when fast is `wanted`, where that serves better.
  Precision ChoosePrecision(const Device& device, Precision wanted);

  // Queues a valid op. The result lies in the backend's workspace.
  absl::StatusOr<Tensor> Run(Backend& backend) const;
};

}  // namespace ternd
