#include "server/rpc/service.h"

#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/guarded.h"
#include "server/rpc/conclude.h"
#include "server/rpc/decode.h"
#include "server/rpc/encode.h"
#include "server/rpc/upload_reactor.h"
#include "server/rpc/wire.h"
#include "ternd/v1/service.grpc.pb.h"

namespace ternd {
namespace {

using Api = v1::TerndService;
using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;
using grpc::ByteBuffer;

// clang-format off
using RawService =
    Api::WithRawCallbackMethod_UploadWeight<
    Api::WithRawCallbackMethod_ReleaseWeight<
    Api::WithRawCallbackMethod_ListWeights<
    Api::WithRawCallbackMethod_DitSingleBlocks<
    Api::WithRawCallbackMethod_Attention<
    Api::WithRawCallbackMethod_HstuAttention<
    Api::WithRawCallbackMethod_Linear<
    Api::WithRawCallbackMethod_GetServerInfo<
    Api::Service>>>>>>>>;
// clang-format on

class Service final : public RawService {
 public:
  Service(Engine& engine, Metrics& metrics) : engine_(engine), metrics_(metrics) {}

  grpc::ServerReadReactor<ByteBuffer>* UploadWeight(Context* context, ByteBuffer* out) override {
    return new UploadReactor(*context, *out, engine_.store(), metrics_);
  }

  Reactor* ReleaseWeight(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Answer("ReleaseWeight", context, [&]() -> absl::Status {
      v1::ReleaseWeightRequest request;
      ABSL_RETURN_IF_ERROR(Parse(*in, request));
      ABSL_RETURN_IF_ERROR(engine_.store().Release(request.hold()));
      return Serialize(v1::ReleaseWeightResponse(), *out);
    });
  }

  Reactor* ListWeights(Context* context, const ByteBuffer* /*in*/, ByteBuffer* out) override {
    return Answer("ListWeights", context,
                  [&] { return Serialize(EncodeWeights(engine_.store()), *out); });
  }

  Reactor* GetServerInfo(Context* context, const ByteBuffer* /*in*/, ByteBuffer* out) override {
    return Answer("GetServerInfo", context,
                  [&] { return Serialize(EncodeServerInfo(engine_), *out); });
  }

  Reactor* DitSingleBlocks(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Compute<v1::DitSingleBlocksRequest, v1::DitSingleBlocksResponse>("DitSingleBlocks",
                                                                            context, in, out);
  }

  Reactor* Attention(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Compute<v1::AttentionRequest, v1::AttentionResponse>("Attention", context, in, out);
  }

  Reactor* HstuAttention(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Compute<v1::HstuAttentionRequest, v1::HstuAttentionResponse>("HstuAttention", context,
                                                                        in, out);
  }

  Reactor* Linear(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Compute<v1::LinearRequest, v1::LinearResponse>("Linear", context, in, out);
  }

 private:
  // A call that needs no worker.
  template <class Work>
  Reactor* Answer(std::string_view method, Context* context, const Work& work) {
    Reactor* const reactor = context->DefaultReactor();
    reactor->Finish(Conclude(method, {Guarded(work)}, metrics_));
    return reactor;
  }

  // Decodes and queues the call on this thread; a worker runs it and replies.
  template <class Request, class Response>
  Reactor* Compute(std::string_view method, Context* context, const ByteBuffer* in,
                   ByteBuffer* out) {
    Reactor* const reactor = context->DefaultReactor();
    auto reply = [this, method, reactor, out](Outcome outcome) {
      if (outcome.status.ok()) {
        outcome.status = Guarded([&] {
          Response response;
          Encode(outcome, *response.mutable_report(), *response.mutable_output());
          return Serialize(response, *out);
        });
      }
      reactor->Finish(Conclude(method, outcome, metrics_));
    };
    const absl::Status accepted = Guarded([&]() -> absl::Status {
      Request request;
      ABSL_RETURN_IF_ERROR(Parse(*in, request));
      ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Call> call, Decode(request, engine_.store()));
      call->is_abandoned = [context] { return context->IsCancelled(); };
      return engine_.Submit(std::move(call), reply);
    });
    if (!accepted.ok()) reply({accepted});
    return reactor;
  }

  Engine& engine_;
  Metrics& metrics_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewTerndService(Engine& engine, Metrics& metrics) {
  return std::make_unique<Service>(engine, metrics);
}

}  // namespace ternd
