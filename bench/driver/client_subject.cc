#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "bench/driver/subject.h"
#include "client/cpp/client.h"

namespace ternd::bench {
namespace {

class ClientSubject final : public Subject {
 public:
  explicit ClientSubject(const std::string& address) : client_(address) {}

  absl::Status AddWeight(const absl::Cord& data, const std::string& format,
                         absl::Span<const int64_t> shape) override {
    ABSL_ASSIGN_OR_RETURN(client::Weight weight, client_.UploadWeight(data, format, shape));
    weights_.push_back(std::move(weight));
    return absl::OkStatus();
  }

  absl::Status Prepare(const Job& job) override {
    calls_.clear();
    options_ = {.precision = job.fast ? client::Precision::kFast : client::Precision::kAccurate,
                .out_dtype = job.out_dtype};
    if (job.op == "single_blocks") {
      AddSingleBlocks(job);
    } else if (job.op == "attention") {
      AddAttention(job);
    } else if (job.op == "hstu_attention") {
      AddHstuAttention(job);
    } else if (job.op == "linear") {
      AddLinear(job);
    } else if (job.op == "conv") {
      calls_.emplace_back([this, job] {
        return client_.Conv(job.tensors.at("x"), job.tensors.at("weight"), job.conv, options_);
      });
    } else if (job.op == "dit_forward" || job.op == "decode" || job.op == "generate") {
      return AddModelCall(job);
    } else {
      return absl::InvalidArgumentError(absl::StrCat("there is no op ", job.op));
    }
    return absl::OkStatus();
  }

  absl::Status Run(int64_t calls) override {
    for (int64_t i = 0; i < calls; ++i) {
      ABSL_RETURN_IF_ERROR(calls_[turn_++ % calls_.size()]().status());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Cord> Output() override {
    ABSL_ASSIGN_OR_RETURN(const client::Result result, calls_.front()());
    return result.output.data;
  }

  std::optional<int64_t> DeviceBytes() const override { return std::nullopt; }

 private:
  void AddSingleBlocks(const Job& job) {
    std::vector<client::SingleBlock> blocks;
    blocks.reserve(job.weights.size() / 2);
    for (size_t i = 0; i < job.weights.size() / 2; ++i) {
      blocks.push_back({weights_.at(job.weights[2 * i]), weights_.at(job.weights[2 * i + 1]),
                        job.tensors.at(absl::StrCat("norm_q.", i)),
                        job.tensors.at(absl::StrCat("norm_k.", i))});
    }
    const client::SingleBlocksArgs args{.shift = job.tensors.at("shift"),
                                        .scale = job.tensors.at("scale"),
                                        .gate = job.tensors.at("gate"),
                                        .cos = job.tensors.at("cos"),
                                        .sin = job.tensors.at("sin"),
                                        .num_heads = job.num_heads};
    calls_.emplace_back([this, h = job.tensors.at("h"), blocks, args] {
      return client_.DitSingleBlocks(h, blocks, args, options_);
    });
  }

  void AddAttention(const Job& job) {
    client::AttentionArgs args = job.attention;
    args.mask = Find(job.tensors, "mask");
    calls_.emplace_back([this, x = job.tensors, args] {
      return client_.Attention(x.at("q"), x.at("k"), x.at("v"), args, options_);
    });
  }

  void AddHstuAttention(const Job& job) {
    client::HstuAttentionArgs args = job.hstu;
    args.bias = Find(job.tensors, "bias");
    calls_.emplace_back([this, x = job.tensors, args] {
      return client_.HstuAttention(x.at("q"), x.at("k"), x.at("v"), args, options_);
    });
  }

  void AddLinear(const Job& job) {
    for (const size_t index : job.weights) {
      calls_.emplace_back([this, x = job.tensors.at("x"), weight = weights_.at(index)] {
        return client_.Linear(x, weight, options_);
      });
    }
  }

  absl::Status AddModelCall(const Job& job) {
    ABSL_ASSIGN_OR_RETURN(const client::Model model, client_.LoadModel(job.model));
    const client::Prompt prompt{job.tensors.at("text"), job.size};
    calls_.emplace_back([this, job, model, prompt]() -> absl::StatusOr<client::Result> {
      const client::Tensor& x = job.tensors.at("latents");
      if (job.op == "decode") {
        return client_.Decode(model, x, job.size, client::ImageFormat::kPixels, options_);
      }
      if (job.op == "dit_forward") {
        return client_.DitForward(model, x, job.sigmas.at(0), prompt, options_);
      }
      ABSL_ASSIGN_OR_RETURN(const client::Result latents,
                            client_.Denoise(model, prompt, {.sigmas = job.sigmas, .noise = x},
                                            {options_.precision, client::DType::kF32}));
      return client_.Decode(model, latents.output, job.size);
    });
    return absl::OkStatus();
  }

  const client::Client client_;
  std::vector<client::Weight> weights_;
  client::CallOptions options_;
  std::vector<std::function<absl::StatusOr<client::Result>()>> calls_;  // Taken in turn.
  size_t turn_ = 0;
};

}  // namespace

std::unique_ptr<Subject> NewClientSubject(const std::string& address) {
  return std::make_unique<ClientSubject>(address);
}

}  // namespace ternd::bench
