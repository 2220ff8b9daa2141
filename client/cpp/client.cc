#include "client/cpp/client.h"

#include <limits>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "client/cpp/connection.h"
#include "client/cpp/messages.h"
#include "ternd/v1/service.grpc.pb.h"

namespace ternd::client {
namespace {

using Stub = Connection::Stub;

template <class Request, class Response>
using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

constexpr size_t kUploadPieceBytes = 1 << 20;
constexpr size_t kMaxMessageBytes = std::numeric_limits<int>::max();

absl::Status CheckSize(const google::protobuf::MessageLite& request) {
  const size_t bytes = request.ByteSizeLong();
  if (bytes <= kMaxMessageBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("the request has %d bytes; a message holds at most %d, so split the call",
                      bytes, kMaxMessageBytes));
}

template <class Request, class Response>
absl::StatusOr<Response> Call(Connection& connection, Method<Request, Response> method,
                              const Request& request,
                              absl::Duration timeout = absl::InfiniteDuration()) {
  ABSL_RETURN_IF_ERROR(CheckSize(request));
  Response response;
  auto attempt = [&](Stub& stub, grpc::ClientContext& context) {
    return (stub.*method)(&context, request, &response);
  };
  ABSL_RETURN_IF_ERROR(connection.Call(timeout, attempt));
  return response;
}

template <class Request, class Response>
absl::StatusOr<Result> Compute(Connection& connection, Method<Request, Response> method,
                               Request& request, const CallOptions& options) {
  *request.mutable_options() = ToMessage(options);
  ABSL_ASSIGN_OR_RETURN(const Response response,
                        Call(connection, method, request, options.timeout));
  return FromMessage(response.report(), response.output());
}

absl::StatusOr<v1::UploadWeightResponse> Upload(Connection& connection, const v1::WeightType& type,
                                                const absl::Cord& data, absl::Duration timeout) {
  v1::UploadWeightResponse response;
  auto attempt = [&](Stub& stub, grpc::ClientContext& context) {
    const auto stream = stub.UploadWeight(&context, &response);
    v1::UploadWeightRequest request;
    *request.mutable_type() = type;
    // A write fails once the server has refused the upload, and Finish() then says why.
    for (size_t sent = 0; stream->Write(request) && sent < data.size(); sent += kUploadPieceBytes) {
      request.clear_type();
      request.set_data(data.Subcord(sent, kUploadPieceBytes));
    }
    stream->WritesDone();
    return stream->Finish();
  };
  ABSL_RETURN_IF_ERROR(connection.Call(timeout, attempt));
  return response;
}

// `call`, with only the hold of its response.
template <class Acquire>
auto HoldOf(Acquire call) {
  return [call = std::move(call)](absl::Duration timeout) -> absl::StatusOr<std::string> {
    ABSL_ASSIGN_OR_RETURN(const auto response, call(timeout));
    return response.hold();
  };
}

template <class Request, class Response>
Holdings::Drop Dropper(Connection& connection, Method<Request, Response> method) {
  return [&connection, method](const std::string& hold, absl::Duration timeout) {
    Request request;
    request.set_hold(hold);
    return Call(connection, method, request, timeout).status();
  };
}

template <class Request>
Request RequestWith(const Tensor& q, const Tensor& k, const Tensor& v) {
  Request request;
  *request.mutable_q() = ToMessage(q);
  *request.mutable_k() = ToMessage(k);
  *request.mutable_v() = ToMessage(v);
  return request;
}

template <class Request, class Block, class Args>
Request RequestWith(const Tensor& h, absl::Span<const Block> blocks, const Args& args) {
  Request request;
  *request.mutable_h() = ToMessage(h);
  for (const Block& block : blocks) *request.add_blocks() = ToMessage(block);
  *request.mutable_cos() = ToMessage(args.cos);
  *request.mutable_sin() = ToMessage(args.sin);
  request.set_num_heads(args.num_heads);
  request.set_eps(args.eps);
  return request;
}

template <class Request>
Request RequestWith(const Model& model, ImageSize size) {
  Request request;
  request.set_model(model.handle);
  request.set_height(size.height);
  request.set_width(size.width);
  return request;
}

template <class Request>
Request RequestWith(const Model& model, const Prompt& prompt) {
  auto request = RequestWith<Request>(model, prompt.size);
  *request.mutable_text() = ToMessage(prompt.text);
  for (const Tensor& image : prompt.references) *request.add_references() = ToMessage(image);
  if (prompt.guidance) request.set_guidance(*prompt.guidance);
  return request;
}

}  // namespace

// Without files to read, opening cannot fail.
Client::Client(const std::string& address) : Client(*Connection::Open(address, {})) {}

absl::StatusOr<Client> Client::Open(const std::string& address, const ConnectOptions& options) {
  ABSL_ASSIGN_OR_RETURN(auto connection, Connection::Open(address, options));
  return Client(std::move(connection));
}

absl::StatusOr<Weight> Client::UploadWeight(const absl::Cord& data, std::string_view format,
                                            absl::Span<const int64_t> shape) const {
  v1::WeightType type;
  type.set_format(format);
  type.mutable_shape()->Assign(shape.begin(), shape.end());
  auto upload = [&connection = *connection_, type, data](absl::Duration timeout) {
    return Upload(connection, type, data, timeout);
  };
  ABSL_ASSIGN_OR_RETURN(const v1::UploadWeightResponse response, upload(absl::InfiniteDuration()));
  connection_->Remember(
      response.hold(),
      {{response.handle()}, HoldOf(upload), Dropper(*connection_, &Stub::ReleaseWeight)});
  return Weight{response.handle(), response.hold()};
}

absl::Status Client::Release(const Weight& weight) const {
  return connection_->Release(weight.hold, Dropper(*connection_, &Stub::ReleaseWeight));
}

absl::StatusOr<std::vector<StoredWeight>> Client::ListWeights() const {
  ABSL_ASSIGN_OR_RETURN(const v1::ListWeightsResponse response,
                        Call(*connection_, &Stub::ListWeights, {}));
  return FromMessage(response);
}

absl::StatusOr<Model> Client::LoadModel(std::string_view name, absl::Duration timeout) const {
  v1::LoadModelRequest request;
  request.set_name(name);
  auto load = [&connection = *connection_, request](absl::Duration limit) {
    return Call(connection, &Stub::LoadModel, request, limit);
  };
  ABSL_ASSIGN_OR_RETURN(const v1::LoadModelResponse response, load(timeout));
  Model model = FromMessage(response.model());
  model.hold = response.hold();
  Holdings::Recipe recipe{{model.handle}, HoldOf(load), Dropper(*connection_, &Stub::UnloadModel)};
  for (const auto& entry : model.weights) recipe.handles.insert(entry.second.handle);
  connection_->Remember(model.hold, std::move(recipe));
  return model;
}

absl::Status Client::UnloadModel(const Model& model) const {
  return connection_->Release(model.hold, Dropper(*connection_, &Stub::UnloadModel));
}

absl::StatusOr<std::vector<Model>> Client::ListModels() const {
  ABSL_ASSIGN_OR_RETURN(const v1::ListModelsResponse response,
                        Call(*connection_, &Stub::ListModels, {}));
  std::vector<Model> models;
  for (const v1::Model& model : response.models()) models.push_back(FromMessage(model));
  return models;
}

absl::StatusOr<Result> Client::DitForward(const Model& model, const Tensor& latents, double sigma,
                                          const Prompt& prompt, const CallOptions& options) const {
  auto request = RequestWith<v1::DitForwardRequest>(model, prompt);
  *request.mutable_latents() = ToMessage(latents);
  request.set_sigma(sigma);
  return Compute(*connection_, &Stub::DitForward, request, options);
}

absl::StatusOr<Result> Client::Denoise(const Model& model, const Prompt& prompt,
                                       const DenoiseArgs& args, const CallOptions& options) const {
  auto request = RequestWith<v1::DenoiseRequest>(model, prompt);
  *request.mutable_options() = ToMessage(options);
  request.set_steps(args.steps);
  request.mutable_sigmas()->Assign(args.sigmas.begin(), args.sigmas.end());
  request.set_seed(args.seed);
  if (args.noise) *request.mutable_noise() = ToMessage(*args.noise);

  ABSL_RETURN_IF_ERROR(CheckSize(request));

  absl::StatusOr<Result> result = absl::InternalError("the server sent no result");
  auto attempt = [&](Stub& stub, grpc::ClientContext& context) {
    const auto stream = stub.Denoise(&context, request);
    for (v1::DenoiseResponse response; stream->Read(&response);) {
      const v1::Progress& progress = response.progress();
      if (!response.has_progress()) {
        result = FromMessage(response.report(), response.output());
      } else if (args.on_progress && !args.on_progress(progress.steps_done(), progress.steps())) {
        context.TryCancel();
        return grpc::Status(grpc::StatusCode::CANCELLED, "on_progress stopped the call");
      }
    }
    return stream->Finish();
  };
  ABSL_RETURN_IF_ERROR(connection_->Call(options.timeout, attempt));
  return result;
}

absl::StatusOr<Result> Client::Decode(const Model& model, const Tensor& latents, ImageSize size,
                                      ImageFormat format, const CallOptions& options) const {
  auto request = RequestWith<v1::DecodeRequest>(model, size);
  *request.mutable_latents() = ToMessage(latents);
  request.set_png(format == ImageFormat::kPng);
  return Compute(*connection_, &Stub::Decode, request, options);
}

absl::StatusOr<Result> Client::DitDoubleBlocks(const Tensor& h,
                                               absl::Span<const DoubleBlock> blocks,
                                               const DoubleBlocksArgs& args,
                                               const CallOptions& options) const {
  auto request = RequestWith<v1::DitDoubleBlocksRequest>(h, blocks, args);
  request.set_text_tokens(args.text_tokens);
  *request.mutable_text_modulation() = ToMessage(args.text_modulation);
  *request.mutable_image_modulation() = ToMessage(args.image_modulation);
  return Compute(*connection_, &Stub::DitDoubleBlocks, request, options);
}

absl::StatusOr<Result> Client::DitSingleBlocks(const Tensor& h,
                                               absl::Span<const SingleBlock> blocks,
                                               const SingleBlocksArgs& args,
                                               const CallOptions& options) const {
  auto request = RequestWith<v1::DitSingleBlocksRequest>(h, blocks, args);
  *request.mutable_shift() = ToMessage(args.shift);
  *request.mutable_scale() = ToMessage(args.scale);
  *request.mutable_gate() = ToMessage(args.gate);
  return Compute(*connection_, &Stub::DitSingleBlocks, request, options);
}

absl::StatusOr<Result> Client::Attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                         const AttentionArgs& args,
                                         const CallOptions& options) const {
  auto request = RequestWith<v1::AttentionRequest>(q, k, v);
  request.set_layout(static_cast<v1::AttentionLayout>(args.layout));
  if (args.scale) request.set_scale(*args.scale);
  request.set_causal(static_cast<v1::Causal>(args.causal));
  if (args.mask) *request.mutable_mask() = ToMessage(*args.mask);
  request.mutable_key_lengths()->Assign(args.key_lengths.begin(), args.key_lengths.end());
  request.mutable_seq_offsets()->Assign(args.seq_offsets.begin(), args.seq_offsets.end());
  request.mutable_key_offsets()->Assign(args.key_offsets.begin(), args.key_offsets.end());
  return Compute(*connection_, &Stub::Attention, request, options);
}

absl::StatusOr<Result> Client::HstuAttention(const Tensor& q, const Tensor& k, const Tensor& v,
                                             const HstuAttentionArgs& args,
                                             const CallOptions& options) const {
  auto request = RequestWith<v1::HstuAttentionRequest>(q, k, v);
  request.mutable_seq_offsets()->Assign(args.seq_offsets.begin(), args.seq_offsets.end());
  request.set_max_seq_len(args.max_seq_len);
  if (args.alpha) request.set_alpha(*args.alpha);
  request.set_causal(args.causal);
  request.mutable_num_targets()->Assign(args.num_targets.begin(), args.num_targets.end());
  request.set_contextual_seq_len(args.contextual_seq_len);
  request.set_max_attn_len(args.max_attn_len);
  request.set_min_full_attn_seq_len(args.min_full_attn_seq_len);
  if (args.attn_scale) *request.mutable_attn_scale() = ToMessage(*args.attn_scale);
  if (args.bias) *request.mutable_bias() = ToMessage(*args.bias);
  return Compute(*connection_, &Stub::HstuAttention, request, options);
}

absl::StatusOr<Result> Client::Linear(const Tensor& x, const Weight& weight,
                                      const CallOptions& options) const {
  v1::LinearRequest request;
  *request.mutable_x() = ToMessage(x);
  request.set_weight(weight.handle);
  return Compute(*connection_, &Stub::Linear, request, options);
}

absl::StatusOr<Result> Client::Conv(const Tensor& x, const Tensor& weight, const ConvArgs& args,
                                    const CallOptions& options) const {
  v1::ConvRequest request;
  *request.mutable_x() = ToMessage(x);
  *request.mutable_weight() = ToMessage(weight);
  if (args.bias) *request.mutable_bias() = ToMessage(*args.bias);
  request.mutable_stride()->Assign(args.stride.begin(), args.stride.end());
  request.mutable_padding()->Assign(args.padding.begin(), args.padding.end());
  request.mutable_dilation()->Assign(args.dilation.begin(), args.dilation.end());
  request.set_groups(args.groups);
  return Compute(*connection_, &Stub::Conv, request, options);
}

absl::StatusOr<ServerInfo> Client::GetServerInfo() const {
  ABSL_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse response,
                        Call(*connection_, &Stub::GetServerInfo, {}));
  return FromMessage(response);
}

}  // namespace ternd::client
