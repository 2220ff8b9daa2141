#include "server/rpc/encode.h"

#include <map>

#include "server/version.h"

namespace ternd {
namespace {

v1::DataType Encode(DType dtype) {
  if (dtype == DType::kF32) return v1::DATA_TYPE_F32;
  return dtype == DType::kF16 ? v1::DATA_TYPE_F16 : v1::DATA_TYPE_BF16;
}

v1::Precision Encode(Precision precision) {
  return precision == Precision::kFast ? v1::PRECISION_FAST : v1::PRECISION_ACCURATE;
}

v1::FallbackReason Encode(Fallback::Reason reason) {
  if (reason == Fallback::Reason::kNoGpu) return v1::FALLBACK_REASON_NO_GPU;
  return reason == Fallback::Reason::kUnsupported ? v1::FALLBACK_REASON_UNSUPPORTED
                                                  : v1::FALLBACK_REASON_WEIGHTS_TOO_LARGE;
}

void Encode(const Budget& budget, v1::Budget& message) {
  message.set_used_bytes(budget.used_bytes);
  message.set_limit_bytes(budget.limit_bytes);
}

void Encode(const StageTimes& times, v1::StageTimes& message) {
  message.set_queue_seconds(times.queue.count());
  message.set_weights_seconds(times.weights.count());
  message.set_upload_seconds(times.upload.count());
  message.set_compute_seconds(times.compute.count());
  message.set_download_seconds(times.download.count());
}

// Finds what a stored model has for each part of its transformer.
class PartsEncoder {
 public:
  PartsEncoder(const StoredModel& model, Transformer& parts) : model_(model) {
    for (const auto& slot : parts.Weights()) weights_.emplace(slot.weight, weights_.size());
    for (const auto& slot : parts.Norms()) norms_.emplace(slot.tensor, norms_.size());
  }

  const std::string& Handle(const Weight& weight) const {
    return model_.weights[weights_.at(&weight)]->handle;
  }

  void Encode(const SingleBlock& block, v1::SingleBlock& message) const {
    message.set_proj(Handle(block.proj));
    message.set_out(Handle(block.out));
    Encode(block.norm_q, *message.mutable_norm_q());
    Encode(block.norm_k, *message.mutable_norm_k());
  }

  void Encode(const DoubleBlock::Stream& stream, v1::DoubleBlock::Stream& message) const {
    message.set_qkv(Handle(stream.qkv));
    message.set_out(Handle(stream.out));
    message.set_mlp_in(Handle(stream.mlp_in));
    message.set_mlp_out(Handle(stream.mlp_out));
    Encode(stream.norm_q, *message.mutable_norm_q());
    Encode(stream.norm_k, *message.mutable_norm_k());
  }

 private:
  void Encode(const Tensor& norm, v1::Tensor& message) const {
    const size_t bytes = model_.config.head_dim * sizeof(float);
    message.set_dtype(v1::DATA_TYPE_F32);
    message.add_shape(model_.config.head_dim);
    message.set_data(model_.norms.Subcord(norms_.at(&norm) * bytes, bytes));
  }

  const StoredModel& model_;
  std::map<const Weight*, size_t> weights_;
  std::map<const Tensor*, size_t> norms_;
};

}  // namespace

void Encode(const Outcome& outcome, v1::CallReport& report, v1::Tensor& output) {
  const Placement& placement = outcome.placement;
  report.set_device(placement.device);
  report.set_precision(Encode(placement.precision));
  if (placement.fallback) {
    report.mutable_fallback()->set_reason(Encode(placement.fallback->reason));
    report.mutable_fallback()->set_detail(placement.fallback->detail);
  }
  Encode(outcome.times, *report.mutable_times());

  output.set_dtype(outcome.is_bytes ? v1::DATA_TYPE_U8 : Encode(outcome.dtype));
  output.mutable_shape()->Assign(outcome.shape.sizes().begin(), outcome.shape.sizes().end());
  output.set_data(outcome.bytes);
}

v1::ListWeightsResponse EncodeWeights(const WeightStore& store) {
  v1::ListWeightsResponse response;
  for (const WeightStore::Listing& listing : store.List()) {
    v1::StoredWeight& weight = *response.add_weights();
    weight.set_handle(listing.handle);
    weight.mutable_type()->set_format(Name(listing.type.format()));
    weight.mutable_type()->add_shape(listing.type.rows());
    weight.mutable_type()->add_shape(listing.type.columns());
    weight.set_size_bytes(listing.type.bytes());
    weight.set_hold_count(listing.holds);
    for (const auto& [device, precision, bytes] : listing.copies) {
      v1::ResidentCopy& copy = *weight.add_copies();
      copy.set_device(device);
      copy.set_precision(Encode(precision));
      copy.set_size_bytes(bytes);
    }
  }
  return response;
}

void Encode(const ModelStore::Listing& listing, v1::Model& message) {
  const StoredModel& model = *listing.model;
  message.set_handle(model.handle);
  message.set_name(listing.name);
  message.set_hold_count(listing.holds);
  message.set_size_bytes(model.host_bytes());
  message.set_width(model.config.width);
  message.set_num_heads(model.config.num_heads());
  message.set_text_channels(model.config.text_channels);
  message.set_latent_channels(model.config.latent_channels);
  message.set_has_guidance(model.config.has_guidance);
  message.set_has_decoder(model.decoder != nullptr);

  Transformer parts(model.config);
  const PartsEncoder encoder(model, parts);
  for (const DoubleBlock& block : parts.double_blocks) {
    v1::DoubleBlock& encoded = *message.add_double_blocks();
    encoder.Encode(block.text, *encoded.mutable_text());
    encoder.Encode(block.image, *encoded.mutable_image());
  }
  for (const SingleBlock& block : parts.single_blocks) {
    encoder.Encode(block, *message.add_single_blocks());
  }
  for (const Transformer::WeightSlot& slot : parts.Weights()) {
    (*message.mutable_weights())[slot.name] = encoder.Handle(*slot.weight);
  }
}

v1::GetServerInfoResponse EncodeServerInfo(const Engine& engine) {
  v1::GetServerInfoResponse response;
  response.set_version(kVersion);
  Encode(engine.store().stats().budget, *response.mutable_host_weights());
  for (const Engine::DeviceState& state : engine.devices()) {
    const DeviceInfo& info = state.device.info();
    v1::Device& device = *response.add_devices();
    device.set_id(info.id);
    device.set_name(info.name);
    device.set_memory_bytes(info.memory_bytes);
    Encode(state.weights.budget, *device.mutable_resident_weights());
  }
  return response;
}

}  // namespace ternd
