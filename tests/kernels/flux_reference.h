#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/models/transformer.h"
#include "tests/reference/host_tensor.h"
#include "tests/reference/synthetic.h"

// FLUX.2's double blocks and whole transformer, from their formulas. Products are in float64, and
// what passes between them is F32.
namespace ternd::test {

using reference::HostTensor;

// Weights and norms are under BFL's names.
struct FluxModel {
  TransformerConfig config;
  std::map<std::string, std::shared_ptr<const HostWeight>> weights;
  std::map<std::string, HostTensor> norms;
};

// The fields are those of DoubleBlocksOp, which runs all the model's double blocks.
struct DoubleStackInputs {
  FluxModel model;
  HostTensor h;
  int64_t text_tokens = 0;
  HostTensor text_modulation, image_modulation, cos, sin;
};

// Those of TransformerOp.
struct Prompt {
  HostTensor text;
  std::vector<HostTensor> references;
  int64_t height = 0, width = 0;
  std::optional<float> guidance;
};

// In the format of its type.
std::shared_ptr<const HostWeight> DenseWeight(const HostTensor& values);

// Ternary in the blocks, and BF16 elsewhere.
FluxModel RandomModel(reference::Random& random, const TransformerConfig& config);
// The blocks alone, which are far quicker to draw.
FluxModel RandomBlocks(reference::Random& random, const TransformerConfig& config);

std::vector<double> ReferenceLinear(const HostTensor& x, const HostWeight& weight);
HostTensor ReferenceDoubleBlocks(const DoubleStackInputs& inputs);
HostTensor ReferenceVelocity(const FluxModel& model, const Prompt& prompt,
                             const HostTensor& latents, double sigma);

}  // namespace ternd::test
