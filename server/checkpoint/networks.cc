#include "server/checkpoint/networks.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/formats/half.h"
#include "server/checkpoint/tensor_names.h"

namespace ternd::checkpoint {
namespace {

class Planner {
 public:
  explicit Planner(const Checkpoint& checkpoint) : checkpoint_(checkpoint), names_(checkpoint) {}

  absl::StatusOr<TransformerPlan> Plan() {
    TransformerPlan plan;
    ABSL_ASSIGN_OR_RETURN(plan.config, Measure());
    if (const absl::Status valid = plan.config.Validate(); !valid.ok()) {
      return checkpoint_.Error(absl::StrCat(valid.message(), Yardsticks()));
    }
    Transformer model(plan.config);
    const size_t in_blocks = model.BlockWeights().size();
    for (const Transformer::WeightSlot& slot : model.Weights()) {
      ABSL_ASSIGN_OR_RETURN(WeightPlan weight, PlanWeight(slot, plan.weights.size() < in_blocks));
      plan.weights.push_back(std::move(weight));
    }
    for (const Transformer::NormSlot& slot : model.Norms()) {
      ABSL_RETURN_IF_ERROR(ReadNorm(slot.name, plan.config.head_dim, plan.norms));
    }
    return plan;
  }

 private:
  absl::StatusOr<TransformerConfig> Measure() {
    TransformerConfig config{
        .double_blocks = names_.CountBlocks("double_blocks"),
        .single_blocks = names_.CountBlocks("single_blocks"),
        .has_guidance = names_.Has("guidance_in.in_layer") || names_.Has("guidance_in.out_layer")};
    if (config.double_blocks + config.single_blocks == 0) {
      return checkpoint_.Error(
          "it has no blocks of a FLUX.2 transformer, under diffusers' names or BFL's");
    }
    const bool by_double = config.double_blocks > 0;
    ABSL_ASSIGN_OR_RETURN(const StoredMatrix image, Yardstick("img_in"));
    ABSL_ASSIGN_OR_RETURN(const StoredMatrix text, Yardstick("txt_in"));
    ABSL_ASSIGN_OR_RETURN(const StoredMatrix time, Yardstick("time_in.in_layer"));
    ABSL_ASSIGN_OR_RETURN(const StoredMatrix mlp, Yardstick(by_double ? "double_blocks.0.img_mlp.2"
                                                                      : "single_blocks.0.linear2"));
    ABSL_ASSIGN_OR_RETURN(const StoredTensor* const norm,
                          FindNorm(by_double ? "double_blocks.0.img_attn.norm.query_norm"
                                             : "single_blocks.0.norm.query_norm"));
    yardsticks_.push_back(norm->name);
    config.width = image.rows;
    config.latent_channels = image.columns;
    config.text_channels = text.columns;
    config.time_channels = time.columns;
    config.mlp_width = mlp.columns - (by_double ? 0 : config.width);
    config.head_dim = norm->shape.elements();

    const Settings& settings = checkpoint_.settings;
    config.rope_axes.fill(config.head_dim / 4);
    config.rope_axes = settings.rope_axes.value_or(config.rope_axes);
    config.rope_theta = settings.rope_theta.value_or(config.rope_theta);
    config.eps = static_cast<float>(settings.eps.value_or(config.eps));
    return config;
  }

  // A matrix that the other tensors' shapes are held to.
  absl::StatusOr<StoredMatrix> Yardstick(std::string_view name) {
    ABSL_ASSIGN_OR_RETURN(StoredMatrix matrix,
                          StoredMatrix::Find(checkpoint_, names_.Modules(name).front()));
    yardsticks_.push_back(matrix.values->name);
    return matrix;
  }

  // Ends a message about a size, since the fault may lie with one of them.
  std::string Yardsticks() const {
    return absl::StrCat(" (sizes come from ", absl::StrJoin(yardsticks_, ", "), ")");
  }

  absl::StatusOr<WeightPlan> PlanWeight(const Transformer::WeightSlot& slot, bool in_block) const {
    const std::vector<std::string> modules = names_.Modules(slot.name);
    const int64_t rows = slot.rows / std::ssize(modules);
    std::vector<WeightPlan::Rows> parts;
    for (const std::string& module : modules) {
      ABSL_ASSIGN_OR_RETURN(const StoredMatrix matrix, StoredMatrix::Find(checkpoint_, module));
      if (matrix.rows != rows || matrix.columns != slot.columns) {
        return matrix.values->Error(absl::StrFormat("is a matrix [%d, %d]; it must be [%d, %d]%s",
                                                    matrix.rows, matrix.columns, rows, slot.columns,
                                                    Yardsticks()));
      }
      const int64_t split = names_.SwapsHalves(slot.name) ? rows / 2 : 0;
      parts.push_back({matrix, split, rows - split});
      if (split > 0) parts.push_back({matrix, 0, split});
    }
    const StoredTensor& stored = *parts.front().matrix.values;
    const bool dense = !in_block && stored.FloatType().ok();
    const absl::StatusOr<WeightType> type =
        WeightType::Make(dense ? *stored.format : WeightFormat::kTq2_0_g128,
                         {RoundUp(slot.rows, TernaryBlock::kWeights),
                          RoundUp(slot.columns, TernaryBlock::kWeights)});
    if (!type.ok()) return stored.Error(absl::StrCat("is too large: ", type.status().message()));
    return WeightPlan{*type, std::move(parts)};
  }

  absl::StatusOr<const StoredTensor*> FindNorm(std::string_view name) const {
    const std::string module = names_.Modules(name).front();
    const std::string usual = absl::StrCat(module, names_.norm_suffix());
    for (const std::string& spelling : {usual, module + ".weight"}) {
      if (const StoredTensor* tensor = checkpoint_.Find(spelling)) return tensor;
    }
    return checkpoint_.Error(absl::StrCat("it has no tensor ", usual));
  }

  absl::Status ReadNorm(std::string_view name, int64_t size, std::vector<float>& norms) const {
    ABSL_ASSIGN_OR_RETURN(const StoredTensor* const tensor, FindNorm(name));
    ABSL_ASSIGN_OR_RETURN(const DType dtype, tensor->FloatType());
    if (tensor->shape.rank() != 1 || tensor->shape[0] != size) {
      return tensor->Error(
          absl::StrFormat("has shape %v; it must be [%d]%s", tensor->shape, size, Yardsticks()));
    }
    std::vector<uint8_t> bytes(tensor->bytes);
    ABSL_RETURN_IF_ERROR(tensor->file->Read(tensor->offset, absl::MakeSpan(bytes)));
    for (int64_t i = 0; i < size; ++i) {
      norms.push_back(LoadFloat(dtype, bytes.data(), i));
      if (!std::isfinite(norms.back())) return tensor->Error("has a value that is not finite");
    }
    return absl::OkStatus();
  }

  const Checkpoint& checkpoint_;
  const TensorNames names_;
  std::vector<std::string> yardsticks_;
};

}  // namespace

absl::StatusOr<TransformerPlan> PlanTransformer(const Checkpoint& checkpoint) {
  return Planner(checkpoint).Plan();
}

absl::StatusOr<VaeWeights> ReadDecoder(const Checkpoint& checkpoint) {
  std::vector<uint8_t> bytes;
  auto lookup = [&](std::string_view name) -> absl::StatusOr<Tensor> {
    const StoredTensor* const tensor = checkpoint.Find(name);
    if (tensor == nullptr) return absl::NotFoundError(name);
    ABSL_ASSIGN_OR_RETURN(const DType dtype, tensor->FloatType());
    bytes.resize(tensor->bytes);
    ABSL_RETURN_IF_ERROR(tensor->file->Read(tensor->offset, absl::MakeSpan(bytes)));
    return Tensor{dtype, tensor->shape, reinterpret_cast<std::byte*>(bytes.data())};
  };
  VaeConfig config;
  config.norm_groups = checkpoint.settings.norm_groups.value_or(config.norm_groups);
  config.batch_norm_eps =
      static_cast<float>(checkpoint.settings.batch_norm_eps.value_or(config.batch_norm_eps));
  absl::StatusOr<VaeWeights> decoder = VaeWeights::Read(lookup, config);
  if (decoder.ok() || decoder.status().message().starts_with(checkpoint.name)) return decoder;
  return checkpoint.Error(decoder.status().message());
}

}  // namespace ternd::checkpoint
