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

// The fields are those of AttentionOp, SingleBlock and SingleBlocksOp.
struct AttentionInputs {
  HostTensor q, k, v;
  AttentionLayout layout = AttentionLayout::kBhsd;
  std::optional<float> scale;
  Causal causal = Causal::kNone;
  std::optional<AttentionMask> mask;
  SequenceBounds sequences;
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

// The stream after the last block.
std::vector<double> SingleBlocks(const StackInputs& inputs);

}  // namespace ternd::reference
