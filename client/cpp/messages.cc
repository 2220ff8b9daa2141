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

v1::CallOptions ToMessage(const CallOptions& options) {
  v1::CallOptions message;
  message.set_precision(static_cast<v1::Precision>(options.precision));
  if (options.out_dtype) message.set_out_dtype(static_cast<v1::DataType>(*options.out_dtype));
  return message;
}

Result FromMessage(const v1::CallReport& report, const v1::Tensor& output) {
  return {.output = {static_cast<DType>(output.dtype()),
                     {output.shape().begin(), output.shape().end()},
                     output.data()},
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
