#include "client/cpp/client.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <limits>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cpp/messages.h"
#include "ternd/v1/service.grpc.pb.h"

namespace ternd::client {
namespace {

using Stub = v1::TerndService::Stub;

template <class Request, class Response>
using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

constexpr size_t kUploadPieceBytes = 1 << 20;
constexpr size_t kMaxMessageBytes = std::numeric_limits<int>::max();

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

template <class Request, class Response>
absl::StatusOr<Response> Call(Stub& stub, Method<Request, Response> method, const Request& request,
                              absl::Duration timeout = absl::InfiniteDuration()) {
  if (const size_t bytes = request.ByteSizeLong(); bytes > kMaxMessageBytes) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the request has %d bytes; a message holds at most %d, so split the call",
                        bytes, kMaxMessageBytes));
  }
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  Response response;
  ABSL_RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response)));
  return response;
}

template <class Request, class Response>
absl::StatusOr<Result> Compute(Stub& stub, Method<Request, Response> method, Request& request,
                               const CallOptions& options) {
  *request.mutable_options() = ToMessage(options);
  ABSL_ASSIGN_OR_RETURN(const Response response, Call(stub, method, request, options.timeout));
  return FromMessage(response.report(), response.output());
}

template <class Request>
Request RequestWith(const Tensor& q, const Tensor& k, const Tensor& v) {
  Request request;
  *request.mutable_q() = ToMessage(q);
  *request.mutable_k() = ToMessage(k);
  *request.mutable_v() = ToMessage(v);
  return request;
}

}  // namespace

struct Client::Connection {
  Stub stub;
};

Client::Client(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC would send even loopback calls to the $http_proxy that is meant for the web.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default calls fail for up to two minutes after a server has come back, on new clients too.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  connection_ = std::make_shared<Connection>(
      Stub(grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments)));
}

absl::StatusOr<Weight> Client::UploadWeight(const absl::Cord& data, std::string_view format,
                                            absl::Span<const int64_t> shape) const {
  grpc::ClientContext context;
  v1::UploadWeightResponse response;
  const auto stream = connection_->stub.UploadWeight(&context, &response);

  v1::UploadWeightRequest request;
  request.mutable_type()->set_format(format);
  request.mutable_type()->mutable_shape()->Assign(shape.begin(), shape.end());
  // A write fails once the server has refused the upload, and Finish() then says why.
  for (size_t sent = 0; stream->Write(request) && sent < data.size(); sent += kUploadPieceBytes) {
    request.clear_type();
    request.set_data(data.Subcord(sent, kUploadPieceBytes));
  }
  stream->WritesDone();
  ABSL_RETURN_IF_ERROR(FromGrpc(stream->Finish()));
  return Weight{response.handle(), response.hold()};
}

absl::Status Client::Release(const Weight& weight) const {
  v1::ReleaseWeightRequest request;
  request.set_hold(weight.hold);
  return Call(connection_->stub, &Stub::ReleaseWeight, request).status();
}

absl::StatusOr<std::vector<StoredWeight>> Client::ListWeights() const {
  ABSL_ASSIGN_OR_RETURN(const v1::ListWeightsResponse response,
                        Call(connection_->stub, &Stub::ListWeights, {}));
  return FromMessage(response);
}

absl::StatusOr<Result> Client::DitSingleBlocks(const Tensor& h,
                                               absl::Span<const SingleBlock> blocks,
                                               const SingleBlocksArgs& args,
                                               const CallOptions& options) const {
  v1::DitSingleBlocksRequest request;
  *request.mutable_h() = ToMessage(h);
  for (const SingleBlock& block : blocks) *request.add_blocks() = ToMessage(block);
  *request.mutable_shift() = ToMessage(args.shift);
  *request.mutable_scale() = ToMessage(args.scale);
  *request.mutable_gate() = ToMessage(args.gate);
  *request.mutable_cos() = ToMessage(args.cos);
  *request.mutable_sin() = ToMessage(args.sin);
  request.set_num_heads(args.num_heads);
  request.set_eps(args.eps);
  return Compute(connection_->stub, &Stub::DitSingleBlocks, request, options);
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
  return Compute(connection_->stub, &Stub::Attention, request, options);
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
  return Compute(connection_->stub, &Stub::HstuAttention, request, options);
}

absl::StatusOr<Result> Client::Linear(const Tensor& x, const Weight& weight,
                                      const CallOptions& options) const {
  v1::LinearRequest request;
  *request.mutable_x() = ToMessage(x);
  request.set_weight(weight.handle);
  return Compute(connection_->stub, &Stub::Linear, request, options);
}

absl::StatusOr<ServerInfo> Client::GetServerInfo() const {
  ABSL_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse response,
                        Call(connection_->stub, &Stub::GetServerInfo, {}));
  return FromMessage(response);
}

}  // namespace ternd::client
