#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "bench/driver/subject.h"
#include "kernels/formats/host_weight.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/conv.h"
#include "kernels/ops/hstu_attention.h"
#include "kernels/ops/linear.h"
#include "server/checkpoint/model_folder.h"
#include "server/checkpoint/networks.h"
#include "server/models/diffusion.h"
#include "server/models/single_blocks.h"
#include "server/models/vae_decoder.h"
#include "server/store/stored_weight.h"

namespace ternd::bench {
namespace {

// Queues one call, and returns where its result will be.
using Call = std::function<absl::StatusOr<Tensor>(Backend&)>;
using Tensors = std::map<std::string, Tensor>;

DType ToKernel(client::DType dtype) {
  if (dtype == client::DType::kF32) return DType::kF32;
  return dtype == client::DType::kF16 ? DType::kF16 : DType::kBF16;
}

Precision Wanted(const Job& job) { return job.fast ? Precision::kFast : Precision::kAccurate; }

class KernelSubject final : public Subject {
 public:
  explicit KernelSubject(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  absl::Status AddWeight(const absl::Cord& data, const std::string& format_name,
                         absl::Span<const int64_t> shape) override {
    ABSL_ASSIGN_OR_RETURN(const WeightFormat format, ParseWeightFormat(format_name));
    ABSL_ASSIGN_OR_RETURN(const WeightType type, WeightType::Make(format, shape));
    std::vector<uint8_t> bytes = client::Tensor{.data = data}.ToVector<uint8_t>();
    ABSL_ASSIGN_OR_RETURN(HostWeight weight, HostWeight::Make(type, std::move(bytes)));
    weights_.push_back({std::make_shared<const HostWeight>(std::move(weight))});
    return absl::OkStatus();
  }

  absl::Status Prepare(const Job& job) override {
    calls_.clear();
    model_.clear();
    weight_bytes_ = 0;
    // A new backend, so that its workspace shows what this job alone needs.
    ABSL_ASSIGN_OR_RETURN(backend_, device_->NewBackend());
    Tensors tensors;
    for (const auto& [name, sent] : job.tensors) {
      if (sent.dtype == client::DType::kBool) continue;
      ABSL_ASSIGN_OR_RETURN(const Shape shape, Shape::Make(name, sent.shape));
      tensors[name] = {ToKernel(sent.dtype), shape};
      ABSL_RETURN_IF_ERROR(backend_->Upload(sent.data, tensors[name]));
      ABSL_RETURN_IF_ERROR(backend_->Wait());  // So that the next reuses the staging memory.
    }

    if (job.op == "single_blocks") return AddSingleBlocks(job, tensors);
    if (job.op == "attention") return AddAttention(job, tensors);
    if (job.op == "hstu_attention") return AddHstuAttention(job, tensors);
    if (job.op == "linear") return AddLinear(job, tensors);
    if (job.op == "conv") return AddConv(job, tensors);
    if (job.op == "decode") return AddDecode(job, tensors);
    if (job.op == "dit_forward") return AddForward(job, tensors);
    return absl::InvalidArgumentError(absl::StrCat("there is no op ", job.op));
  }

  absl::Status Run(int64_t calls) override {
    for (int64_t i = 0; i < calls; ++i) {
      const Workspace::Scope scope(backend_->workspace());
      ABSL_RETURN_IF_ERROR(calls_[turn_++ % calls_.size()](*backend_).status());
    }
    return backend_->Wait();
  }

  absl::StatusOr<absl::Cord> Output() override {
    const Workspace::Scope scope(backend_->workspace());
    ABSL_ASSIGN_OR_RETURN(const Tensor output, calls_.front()(*backend_));
    return backend_->Download(output);
  }

  std::optional<int64_t> DeviceBytes() const override {
    return weight_bytes_ + backend_->workspace().capacity();
  }

 private:
  struct StoredWeight {
    std::shared_ptr<const HostWeight> host;
    std::map<Precision, std::unique_ptr<ResidentWeight>> copies;
  };

  absl::StatusOr<std::vector<Weight>> LoadWeights(const Job& job, Precision precision) {
    std::vector<Weight> loaded;
    for (const size_t index : job.weights) {
      StoredWeight& weight = weights_.at(index);
      std::unique_ptr<ResidentWeight>& copy = weight.copies[precision];
      if (copy == nullptr) {
        ABSL_ASSIGN_OR_RETURN(copy, device_->LoadWeight(weight.host, precision));
      }
      weight_bytes_ += device_->WeightBytes(*weight.host, precision);
      loaded.push_back({copy->rows(), copy->columns(), /*ternary=*/true, copy.get()});
    }
    return loaded;
  }

  absl::Status AddSingleBlocks(const Job& job, const Tensors& tensors) {
    SingleBlocksOp op{.h = tensors.at("h"),
                      .shift = tensors.at("shift"),
                      .scale = tensors.at("scale"),
                      .gate = tensors.at("gate"),
                      .cos = tensors.at("cos"),
                      .sin = tensors.at("sin"),
                      .num_heads = job.num_heads,
                      .out_dtype = ToKernel(job.out_dtype)};
    if (op.h.dtype == DType::kF32) {
      return absl::InvalidArgumentError("h must have 16 bits: each call would overwrite an F32 h");
    }
    ABSL_ASSIGN_OR_RETURN(const std::vector<Weight> weights,
                          LoadWeights(job, op.ChoosePrecision(*device_, Wanted(job))));
    for (size_t i = 0; i < weights.size() / 2; ++i) {
      op.blocks.push_back({weights[2 * i], weights[2 * i + 1],
                           tensors.at(absl::StrCat("norm_q.", i)),
                           tensors.at(absl::StrCat("norm_k.", i))});
    }
    return Add(op);
  }

  absl::Status AddAttention(const Job& job, const Tensors& tensors) {
    const client::AttentionArgs& args = job.attention;
    AttentionOp op{
        .q = tensors.at("q"),
        .k = tensors.at("k"),
        .v = tensors.at("v"),
        .out_dtype = ToKernel(job.out_dtype),
        .causal = args.causal == client::Causal::kNone ? Causal::kNone : Causal::kTopLeft,
        .sequences = {.seq_offsets = args.seq_offsets, .key_lengths = args.key_lengths}};
    if (const std::optional<client::Tensor> sent = Find(job.tensors, "mask")) {
      AttentionMask& mask = op.mask.emplace();
      ABSL_ASSIGN_OR_RETURN(mask.shape, Shape::Make("mask", sent->shape));
      ABSL_ASSIGN_OR_RETURN(mask.data, backend_->UploadBytes(sent->data));
    }
    op.ChoosePrecision(*device_, Wanted(job));
    return Add(op);
  }

  absl::Status AddHstuAttention(const Job& job, const Tensors& tensors) {
    HstuAttentionOp op{.q = tensors.at("q"),
                       .k = tensors.at("k"),
                       .v = tensors.at("v"),
                       .seq_offsets = job.hstu.seq_offsets,
                       .num_targets = job.hstu.num_targets,
                       .max_seq_len = job.hstu.max_seq_len,
                       .mask = {.max_attn_len = job.hstu.max_attn_len},
                       .bias = Find(tensors, "bias"),
                       .out_dtype = ToKernel(job.out_dtype)};
    op.ChoosePrecision(*device_, Wanted(job));
    return Add(op);
  }

  absl::Status AddLinear(const Job& job, const Tensors& tensors) {
    LinearOp op{.x = tensors.at("x"), .out_dtype = ToKernel(job.out_dtype)};
    ABSL_ASSIGN_OR_RETURN(const std::vector<Weight> weights,
                          LoadWeights(job, op.ChoosePrecision(*device_, Wanted(job))));
    for (const Weight& weight : weights) {
      op.weight = weight;
      ABSL_RETURN_IF_ERROR(Add(op));
    }
    return absl::OkStatus();
  }

  absl::Status AddConv(const Job& job, const Tensors& tensors) {
    return Add(ConvOp{.x = tensors.at("x"),
                      .weight = tensors.at("weight"),
                      .stride = job.conv.stride,
                      .padding = job.conv.padding,
                      .groups = job.conv.groups,
                      .out_dtype = ToKernel(job.out_dtype)});
  }

  absl::Status AddDecode(const Job& job, const Tensors& tensors) {
    ABSL_ASSIGN_OR_RETURN(const auto files, checkpoint::OpenModel(job.model_dir, job.model));
    if (!files.vae) return absl::InvalidArgumentError("the model has no VAE");
    ABSL_ASSIGN_OR_RETURN(VaeWeights vae, checkpoint::ReadDecoder(*files.vae));
    ABSL_ASSIGN_OR_RETURN(model_.emplace_back(), vae.Load(*device_));
    weight_bytes_ += vae.ResidentBytes(*device_);
    return Add(VaeDecodeOp{.vae = std::make_shared<VaeWeights>(std::move(vae)),
                           .weight = {.resident = model_.back().get()},
                           .latents = tensors.at("latents"),
                           .height = job.size.height,
                           .width = job.size.width,
                           .out_dtype = ToKernel(job.out_dtype)});
  }

  absl::Status AddForward(const Job& job, const Tensors& tensors) {
    ABSL_ASSIGN_OR_RETURN(const auto files, checkpoint::OpenModel(job.model_dir, job.model));
    ABSL_ASSIGN_OR_RETURN(auto plan, checkpoint::PlanTransformer(files.transformer));
    DitForwardOp op{{.model = Transformer(plan.config),
                     .text = tensors.at("text"),
                     .height = job.size.height,
                     .width = job.size.width,
                     .out_dtype = ToKernel(job.out_dtype)},
                    tensors.at("latents"),
                    job.sigmas.at(0)};
    ABSL_RETURN_IF_ERROR(backend_->Upload(client::ToCord(std::move(plan.norms)), op.model.norms));
    const Precision precision = op.ChoosePrecision(*device_, Wanted(job));
    auto source = plan.weights.begin();
    for (const Transformer::WeightSlot& slot : op.model.Weights()) {
      ABSL_ASSIGN_OR_RETURN(HostWeight host, source++->Read());
      const ternd::StoredWeight weight{.host = std::make_shared<HostWeight>(std::move(host))};
      ABSL_ASSIGN_OR_RETURN(model_.emplace_back(), weight.LoadOn(*device_, precision));
      weight_bytes_ += weight.BytesOn(*device_, precision);
      *slot.weight = weight.Unplaced();
      slot.weight->resident = model_.back().get();
    }
    return Add(op);
  }

  template <class Op>
  absl::Status Add(const Op& op) {
    ABSL_RETURN_IF_ERROR(op.Validate());
    ABSL_RETURN_IF_ERROR(op.CheckSupport(device_->info()));
    calls_.emplace_back([op](Backend& backend) { return op.Run(backend); });
    return absl::OkStatus();
  }

  const std::unique_ptr<Device> device_;
  std::vector<StoredWeight> weights_;
  std::vector<std::unique_ptr<ResidentWeight>> model_;  // Of this job.
  std::unique_ptr<Backend> backend_;
  std::vector<Call> calls_;  // Taken in turn.
  size_t turn_ = 0;
  int64_t weight_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Subject> NewKernelSubject(std::unique_ptr<Device> device) {
  return std::make_unique<KernelSubject>(std::move(device));
}

}  // namespace ternd::bench
