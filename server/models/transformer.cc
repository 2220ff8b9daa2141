#include "server/models/transformer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace ternd {
namespace {

// Each stream of each double block, with the start of its names.
std::vector<std::pair<std::string, DoubleBlock::Stream*>> Streams(Transformer& model) {
  std::vector<std::pair<std::string, DoubleBlock::Stream*>> streams;
  for (size_t i = 0; i < model.double_blocks.size(); ++i) {
    streams.emplace_back(absl::StrCat("double_blocks.", i, ".txt_"), &model.double_blocks[i].text);
    streams.emplace_back(absl::StrCat("double_blocks.", i, ".img_"), &model.double_blocks[i].image);
  }
  return streams;
}

std::string SinglePrefix(size_t index) { return absl::StrCat("single_blocks.", index, "."); }

}  // namespace

absl::Status TransformerConfig::Validate() const {
  auto is_whole_groups = [](int64_t size) {
    return size > 0 && size % TernaryBlock::kWeights == 0;
  };
  if (!is_whole_groups(width) || !is_whole_groups(mlp_width)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the width is %d and the MLP's is %d; both must be positive multiples of 128", width,
        mlp_width));
  }
  if (head_dim < 2 || head_dim > BlockStream::kMaxHeadDim || head_dim % 2 != 0 ||
      width % head_dim != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the norms give head_dim %d; it must be even, at most %d, and divide the width, %d",
        head_dim, BlockStream::kMaxHeadDim, width));
  }
  if (latent_channels < 1 || text_channels < 1 || time_channels < 2 || time_channels % 2 != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the embedders take %d latent, %d text and %d time channels; each must be positive, and "
        "the last even",
        latent_channels, text_channels, time_channels));
  }
  if (std::max(double_blocks, single_blocks) > kMaxBlocks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there are %d double and %d single blocks; the most is %d of each",
                        double_blocks, single_blocks, kMaxBlocks));
  }
  auto is_pairs = [&](int64_t size) { return size >= 0 && size <= head_dim && size % 2 == 0; };
  if (!std::ranges::all_of(rope_axes, is_pairs) ||
      std::reduce(rope_axes.begin(), rope_axes.end()) != head_dim) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "axes_dims_rope is [%s]; it must be even numbers that add up to head_dim, %d",
        absl::StrJoin(rope_axes, ", "), head_dim));
  }
  if (!std::isfinite(rope_theta) || rope_theta < 1 || !std::isnormal(eps) || eps < 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rope_theta is %g and eps is %g; they must be finite, and at least 1 and 1.2e-38",
        rope_theta, eps));
  }
  return absl::OkStatus();
}

Transformer::Transformer(const TransformerConfig& config)
    : config(config), double_blocks(config.double_blocks), single_blocks(config.single_blocks) {
  norms.shape = *Shape::Make("the norms", {std::ssize(Norms()), config.head_dim});
}

std::vector<Transformer::WeightSlot> Transformer::BlockWeights() {
  const int64_t width = config.width;
  const int64_t mlp_width = config.mlp_width;
  std::vector<WeightSlot> slots;
  for (const auto& [prefix, stream] : Streams(*this)) {
    slots.push_back({prefix + "attn.qkv", 3 * width, width, &stream->qkv});
    slots.push_back({prefix + "attn.proj", width, width, &stream->out});
    slots.push_back({prefix + "mlp.0", 2 * mlp_width, width, &stream->mlp_in});
    slots.push_back({prefix + "mlp.2", width, mlp_width, &stream->mlp_out});
  }
  for (size_t i = 0; i < single_blocks.size(); ++i) {
    SingleBlock& block = single_blocks[i];
    slots.push_back({SinglePrefix(i) + "linear1", 3 * width + 2 * mlp_width, width, &block.proj});
    slots.push_back({SinglePrefix(i) + "linear2", width, width + mlp_width, &block.out});
  }
  return slots;
}

std::vector<Transformer::WeightSlot> Transformer::OtherWeights() {
  const int64_t width = config.width;
  std::vector<WeightSlot> slots = {
      {"img_in", width, config.latent_channels, &image_in},
      {"txt_in", width, config.text_channels, &text_in},
      {"time_in.in_layer", width, config.time_channels, &time.in},
      {"time_in.out_layer", width, width, &time.out},
      {"double_stream_modulation_txt.lin", 6 * width, width, &text_modulation},
      {"double_stream_modulation_img.lin", 6 * width, width, &image_modulation},
      {"single_stream_modulation.lin", 3 * width, width, &single_modulation},
      {"final_layer.adaLN_modulation.1", 2 * width, width, &final_modulation},
      {"final_layer.linear", config.latent_channels, width, &out},
  };
  if (config.has_guidance) {
    slots.push_back({"guidance_in.in_layer", width, config.time_channels, &guidance.in});
    slots.push_back({"guidance_in.out_layer", width, width, &guidance.out});
  }
  return slots;
}

std::vector<Transformer::WeightSlot> Transformer::Weights() {
  std::vector<WeightSlot> slots = BlockWeights();
  std::ranges::move(OtherWeights(), std::back_inserter(slots));
  return slots;
}

std::vector<Transformer::NormSlot> Transformer::Norms() {
  std::vector<NormSlot> slots;
  auto add = [&](const std::string& prefix, auto& owner) {
    slots.push_back({prefix + "norm.query_norm", &owner.norm_q});
    slots.push_back({prefix + "norm.key_norm", &owner.norm_k});
  };
  for (const auto& [prefix, stream] : Streams(*this)) add(prefix + "attn.", *stream);
  for (size_t i = 0; i < single_blocks.size(); ++i) add(SinglePrefix(i), single_blocks[i]);
  return slots;
}

}  // namespace ternd
