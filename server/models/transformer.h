#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/core/tensor.h"
#include "kernels/core/weight.h"
#include "server/models/blocks.h"

// The shape of FLUX.2's transformer, and the names of its parts.
namespace ternd {

struct TransformerConfig {
  // Twenty times as many as the largest FLUX.2 has.
  static constexpr int64_t kMaxBlocks = 1024;

  // Returns InvalidArgument, naming the cause.
  absl::Status Validate() const;

  int64_t num_heads() const { return width / head_dim; }

  int64_t width = 0, mlp_width = 0, head_dim = 0;
  int64_t latent_channels = 0, text_channels = 0, time_channels = 0;
  int64_t double_blocks = 0, single_blocks = 0;
  bool has_guidance = false;
  std::array<int64_t, 4> rope_axes{};  // A head's channels for the image, row, column and word.
  double rope_theta = 2000;
  float eps = 1e-6F;
};

struct Transformer {
  // A matrix, under BFL's name for it. Its weight is padded with zeros to multiples of 128.
  struct WeightSlot {
    std::string name;
    int64_t rows, columns;
    Weight* weight;
  };

  struct NormSlot {
    std::string name;
    Tensor* tensor;
  };

  struct Embedder {
    Weight in, out;
  };

  Transformer() = default;
  explicit Transformer(const TransformerConfig& config);  // With nothing placed yet.

  // The order is fixed.
  std::vector<WeightSlot> BlockWeights();
  std::vector<WeightSlot> OtherWeights();
  std::vector<WeightSlot> Weights();  // Those two, one after the other.
  std::vector<NormSlot> Norms();

  TransformerConfig config;
  Weight image_in, text_in;
  Embedder time, guidance;
  Weight text_modulation, image_modulation, single_modulation;
  Weight final_modulation;  // Shift, then scale.
  Weight out;
  std::vector<DoubleBlock> double_blocks;
  std::vector<SingleBlock> single_blocks;
  Tensor norms;  // F32 [Norms().size(), head_dim]: all the blocks' norms, as one upload.
};

}  // namespace ternd
