#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/stored_matrix.h"
#include "server/models/transformer.h"
#include "server/models/vae_weights.h"

// From a checkpoint, under diffusers' names or BFL's, to a network whose sizes are the tensors'.
// Each returns InvalidArgument, naming the file and the tensor, for one that is missing or wrong.
namespace ternd::checkpoint {

// A transformer whose shapes have all been checked, and whose matrices are yet to be read.
struct TransformerPlan {
  TransformerConfig config;
  std::vector<WeightPlan> weights;  // In the order of Transformer::Weights().
  std::vector<float> norms;         // The content of Transformer::norms.
};

absl::StatusOr<TransformerPlan> PlanTransformer(const Checkpoint& checkpoint);

absl::StatusOr<VaeWeights> ReadDecoder(const Checkpoint& checkpoint);

}  // namespace ternd::checkpoint
