#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "kernels/formats/host_weight.h"
#include "kernels/ops/attention.h"
#include "tests/reference/host_tensor.h"

// The ops in float64, straight from their formulas. Results are dense and row-major.
namespace ternd::reference {

// The fields are those of AttentionOp, HstuAttentionOp, SingleBlock and SingleBlocksOp.
struct AttentionInputs {
  HostTensor q, k, v;
  AttentionLayout layout = AttentionLayout::kBhsd;
  std::optional<float> scale;
  Causal causal = Causal::kNone;
  std::optional<AttentionMask> mask;
  SequenceBounds sequences;
};

struct HstuInputs {
  HostTensor q, k, v;
  std::vector<int64_t> seq_offsets, num_targets;
  int64_t max_seq_len = 0;
  HstuMask mask;
  std::optional<float> alpha;
  std::optional<HostTensor> attn_scale, bias;
};

struct Block {
  std::shared_ptr<const HostWeight> proj, out;
  HostTensor norm_q, norm_k;
};

struct StackInputs {
  HostTensor h;
  std::vector<Block> blocks;
  HostTensor shift, scale, gate, cos, sin;
  int64_t num_heads = 0;
  float eps = 1e-6F;
};

std::vector<double> Linear(const HostTensor& x, const HostWeight& weight);

std::vector<double> Attention(const AttentionInputs& inputs);

// Whether the token at position i of a sequence sees the one at j, by the rule of Meta's reference.
bool HstuSees(const HstuMask& mask, int64_t length, int64_t targets, int64_t i, int64_t j);

std::vector<double> HstuAttention(const HstuInputs& inputs);

// The stream after the last block.
std::vector<double> SingleBlocks(const StackInputs& inputs);

}  // namespace ternd::reference
