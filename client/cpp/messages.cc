#include "client/cpp/messages.h"

namespace ternd::client {
namespace {

StageTimes FromMessage(const v1::StageTimes& times) {
  return {.queue = absl::Seconds(times.queue_seconds()),
          .weights = absl::Seconds(times.weights_seconds()),
          .upload = absl::Seconds(times.upload_seconds()),
          .compute = absl::Seconds(times.compute_seconds()),
          .download = absl::Seconds(times.download_seconds())};
}

ServerInfo::Budget FromMessage(const v1::Budget& budget) {
  return {budget.used_bytes(), budget.limit_bytes()};
}

Tensor FromMessage(const v1::Tensor& tensor) {
  return {static_cast<DType>(tensor.dtype()),
          {tensor.shape().begin(), tensor.shape().end()},
          tensor.data()};
}

DoubleBlock::Stream FromMessage(const v1::DoubleBlock::Stream& stream) {
  return {.qkv = {stream.qkv()},
          .out = {stream.out()},
          .mlp_in = {stream.mlp_in()},
          .mlp_out = {stream.mlp_out()},
          .norm_q = FromMessage(stream.norm_q()),
          .norm_k = FromMessage(stream.norm_k())};
}

v1::DoubleBlock::Stream StreamMessage(const DoubleBlock::Stream& stream) {
  v1::DoubleBlock::Stream message;
  message.set_qkv(stream.qkv.handle);
  message.set_out(stream.out.handle);
  message.set_mlp_in(stream.mlp_in.handle);
  message.set_mlp_out(stream.mlp_out.handle);
  *message.mutable_norm_q() = ToMessage(stream.norm_q);
  *message.mutable_norm_k() = ToMessage(stream.norm_k);
  return message;
}

}  // namespace

v1::Tensor ToMessage(const Tensor& tensor) {
  v1::Tensor message;
  message.set_dtype(static_cast<v1::DataType>(tensor.dtype));
  message.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  message.set_data(tensor.data);
  return message;
}

v1::SingleBlock ToMessage(const SingleBlock& block) {
  v1::SingleBlock message;
  message.set_proj(block.proj.handle);
  message.set_out(block.out.handle);
  *message.mutable_norm_q() = ToMessage(block.norm_q);
  *message.mutable_norm_k() = ToMessage(block.norm_k);
  return message;
}

v1::DoubleBlock ToMessage(const DoubleBlock& block) {
  v1::DoubleBlock message;
  *message.mutable_text() = StreamMessage(block.text);
  *message.mutable_image() = StreamMessage(block.image);
  return message;
}

v1::CallOptions ToMessage(const CallOptions& options) {
  v1::CallOptions message;
  message.set_precision(static_cast<v1::Precision>(options.precision));
  if (options.out_dtype) message.set_out_dtype(static_cast<v1::DataType>(*options.out_dtype));
  return message;
}

Result FromMessage(const v1::CallReport& report, const v1::Tensor& output) {
  return {.output = FromMessage(output),
          .device = report.device(),
          .fallback = static_cast<FallbackReason>(report.fallback().reason()),
          .fallback_detail = report.fallback().detail(),
          .precision = static_cast<Precision>(report.precision()),
          .times = FromMessage(report.times())};
}

std::vector<StoredWeight> FromMessage(const v1::ListWeightsResponse& response) {
  std::vector<StoredWeight> weights;
  for (const v1::StoredWeight& weight : response.weights()) {
    weights.push_back({.handle = weight.handle(),
                       .format = weight.type().format(),
                       .shape = {weight.type().shape().begin(), weight.type().shape().end()},
                       .size_bytes = weight.size_bytes(),
                       .hold_count = weight.hold_count()});
    for (const v1::ResidentCopy& copy : weight.copies()) {
      weights.back().copies.push_back(
          {copy.device(), static_cast<Precision>(copy.precision()), copy.size_bytes()});
    }
  }
  return weights;
}

Model FromMessage(const v1::Model& message) {
  Model model{.handle = message.handle(),
              .name = message.name(),
              .hold_count = message.hold_count(),
              .size_bytes = message.size_bytes(),
              .width = message.width(),
              .num_heads = message.num_heads(),
              .text_channels = message.text_channels(),
              .latent_channels = message.latent_channels(),
              .has_guidance = message.has_guidance(),
              .has_decoder = message.has_decoder()};
  for (const v1::DoubleBlock& block : message.double_blocks()) {
    model.double_blocks.push_back({FromMessage(block.text()), FromMessage(block.image())});
  }
  for (const v1::SingleBlock& block : message.single_blocks()) {
    model.single_blocks.push_back(
        {{block.proj()}, {block.out()}, FromMessage(block.norm_q()), FromMessage(block.norm_k())});
  }
  for (const auto& [name, handle] : message.weights()) model.weights[name] = {handle};
  return model;
}

ServerInfo FromMessage(const v1::GetServerInfoResponse& response) {
  ServerInfo info{.version = response.version(),
                  .host_weights = FromMessage(response.host_weights())};
  for (const v1::Device& device : response.devices()) {
    info.devices.push_back({device.id(), device.name(), device.memory_bytes(),
                            FromMessage(device.resident_weights())});
  }
  return info;
}

}  // namespace ternd::client
