#include "server/checkpoint/tensor_names.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace ternd::checkpoint {
namespace {

constexpr std::string_view kComfyPrefix = "model.diffusion_model.";
constexpr std::string_view kFinalModulation = "final_layer.adaLN_modulation.1";

struct Renaming {
  std::string_view bfl, diffusers;
};

constexpr Renaming kRenamings[] = {
    {"img_in", "x_embedder"},
    {"txt_in", "context_embedder"},
    {"time_in.in_layer", "time_guidance_embed.timestep_embedder.linear_1"},
    {"time_in.out_layer", "time_guidance_embed.timestep_embedder.linear_2"},
    {"guidance_in.in_layer", "time_guidance_embed.guidance_embedder.linear_1"},
    {"guidance_in.out_layer", "time_guidance_embed.guidance_embedder.linear_2"},
    {"double_stream_modulation_img.lin", "double_stream_modulation_img.linear"},
    {"double_stream_modulation_txt.lin", "double_stream_modulation_txt.linear"},
    {"single_stream_modulation.lin", "single_stream_modulation.linear"},
    {kFinalModulation, "norm_out.linear"},
    {"final_layer.linear", "proj_out"},

    // The rest follow the number of a block in one of these two.
    {"double_blocks", "transformer_blocks"},
    {"single_blocks", "single_transformer_blocks"},

    {"img_attn.qkv", "attn.to_q attn.to_k attn.to_v"},
    {"img_attn.norm.query_norm", "attn.norm_q"},
    {"img_attn.norm.key_norm", "attn.norm_k"},
    {"img_attn.proj", "attn.to_out.0"},
    {"img_mlp.0", "ff.linear_in"},
    {"img_mlp.2", "ff.linear_out"},
    {"txt_attn.qkv", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"},
    {"txt_attn.norm.query_norm", "attn.norm_added_q"},
    {"txt_attn.norm.key_norm", "attn.norm_added_k"},
    {"txt_attn.proj", "attn.to_add_out"},
    {"txt_mlp.0", "ff_context.linear_in"},
    {"txt_mlp.2", "ff_context.linear_out"},

    {"linear1", "attn.to_qkv_mlp_proj"},
    {"linear2", "attn.to_out"},
    {"norm.query_norm", "attn.norm_q"},
    {"norm.key_norm", "attn.norm_k"},
};

// Empty for a name that is not in the table.
std::string_view ToDiffusers(std::string_view name) {
  const auto* const found = std::ranges::find(kRenamings, name, &Renaming::bfl);
  return found == std::end(kRenamings) ? "" : found->diffusers;
}

}  // namespace

TensorNames::TensorNames(const Checkpoint& checkpoint)
    : checkpoint_(checkpoint),
      prefix_(HasPrefix(kComfyPrefix) ? kComfyPrefix : ""),
      diffusers_(!HasPrefix(prefix_ + "double_blocks.") && !HasPrefix(prefix_ + "single_blocks.")) {
}

std::vector<std::string> TensorNames::Modules(std::string_view name) const {
  if (!diffusers_) return {absl::StrCat(prefix_, name)};
  if (!ToDiffusers(name).empty()) return {absl::StrCat(prefix_, ToDiffusers(name))};
  const std::vector<std::string_view> path = absl::StrSplit(name, absl::MaxSplits('.', 2));
  std::vector<std::string> modules;
  for (const std::string_view member : absl::StrSplit(ToDiffusers(path[2]), ' ')) {
    modules.push_back(absl::StrCat(prefix_, ToDiffusers(path[0]), ".", path[1], ".", member));
  }
  return modules;
}

bool TensorNames::SwapsHalves(std::string_view name) const {
  return diffusers_ && name == kFinalModulation;
}

int64_t TensorNames::CountBlocks(std::string_view stack) const {
  const std::string prefix = Modules(stack).front() + ".";
  int64_t count = 0;
  for (const auto& [name, tensor] : checkpoint_.tensors) {
    uint32_t number = 0;
    if (name.starts_with(prefix) &&
        std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number).ec ==
            std::errc()) {
      count = std::max(count, int64_t{number} + 1);
    }
  }
  return count;
}

bool TensorNames::Has(std::string_view name) const { return HasPrefix(Modules(name).front()); }

bool TensorNames::HasPrefix(std::string_view prefix) const {
  const auto next = checkpoint_.tensors.lower_bound(prefix);
  return next != checkpoint_.tensors.end() && next->first.starts_with(prefix);
}

}  // namespace ternd::checkpoint
