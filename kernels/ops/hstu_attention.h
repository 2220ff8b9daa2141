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

// attn_scale * silu(alpha * q k^T + bias) v, over the keys that HstuKeys() shows. The methods are
// as in AttentionOp.
struct HstuAttentionOp {
  // [batch, tokens, heads, head_dim], or [tokens, heads, head_dim] if there are offsets. If q has
  // fewer tokens, they are the last of each sequence, equally many of each.
  Tensor q, k, v;
  std::vector<int64_t> seq_offsets;  // Into k and v.
  std::vector<int64_t> num_targets;  // For each sequence, or empty.
  int64_t max_seq_len = 0;
  HstuMask mask;
  std::optional<float> alpha;  // 1 / sqrt(head_dim) if unset.
  std::optional<Tensor>
      attn_scale;  // One element, or one for each query. 1 / max_seq_len if unset.
  // Broadcasts to [sequences, heads, queries, keys], and may have spare keys. It may have spare
  // queries too, unless q has only the last tokens.
  std::optional<Tensor> bias;
  DType out_dtype = DType::kF32;
  Precision precision = Precision::kAccurate;

  absl::Status Validate() const;
  absl::Status CheckSupport(const DeviceInfo& device) const;
  absl::StatusOr<Shape> ResultShape() const;
  Precision ChoosePrecision(const Device& device, Precision wanted);
  absl::StatusOr<Tensor> Run(Backend& backend) const;
};

}  // namespace ternd
