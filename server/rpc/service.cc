#include "server/rpc/service.h"

#include <functional>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/busy.h"
#include "server/guarded.h"
#include "server/rpc/conclude.h"
#include "server/rpc/decode.h"
#include "server/rpc/encode.h"
#include "server/rpc/stream_reactor.h"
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
    Api::WithRawCallbackMethod_LoadModel<
    Api::WithRawCallbackMethod_UnloadModel<
    Api::WithRawCallbackMethod_ListModels<
    Api::WithRawCallbackMethod_DitForward<
    Api::WithRawCallbackMethod_Denoise<
    Api::WithRawCallbackMethod_Decode<
    Api::WithRawCallbackMethod_DitDoubleBlocks<
    Api::WithRawCallbackMethod_DitSingleBlocks<
    Api::WithRawCallbackMethod_Attention<
    Api::WithRawCallbackMethod_HstuAttention<
    Api::WithRawCallbackMethod_Linear<
    Api::WithRawCallbackMethod_Conv<
    Api::WithRawCallbackMethod_GetServerInfo<
    Api::Service>>>>>>>>>>>>>>>>;
// clang-format on

class Service final : public RawService {
 public:
  Service(Engine& engine, Metrics& metrics, const std::atomic<bool>& started)
      : engine_(engine), metrics_(metrics), started_(started) {}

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

  Reactor* LoadModel(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    Reactor* const reactor = context->DefaultReactor();
    auto reply = [this, context, reactor, out](absl::StatusOr<ModelStore::Receipt> receipt) {
      const absl::Status status = Guarded([&]() -> absl::Status {
        ABSL_RETURN_IF_ERROR(receipt.status());
        if (context->IsCancelled()) return absl::CancelledError("the caller left");
        v1::LoadModelResponse response;
        Encode(receipt->listing, *response.mutable_model());
        response.set_hold(receipt->hold);
        return Serialize(response, *out);
      });
      // A caller who never gets the hold could never release it.
      if (receipt.ok() && !status.ok()) engine_.models().Release(receipt->hold).IgnoreError();
      if (receipt.ok()) receipt->listing.model.reset();  // The caller may unload it at once.
      reactor->Finish(Conclude("LoadModel", context->client_metadata(), {status}, metrics_));
    };
    const absl::Status accepted = Admit(context, [&]() -> absl::Status {
      v1::LoadModelRequest request;
      ABSL_RETURN_IF_ERROR(Parse(*in, request));
      return engine_.SubmitLoad(
          {.name = request.name(), .is_abandoned = [context] { return context->IsCancelled(); }},
          reply);
    });
    if (!accepted.ok()) reply(accepted);
    return reactor;
  }

  Reactor* UnloadModel(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Answer("UnloadModel", context, [&]() -> absl::Status {
      v1::UnloadModelRequest request;
      ABSL_RETURN_IF_ERROR(Parse(*in, request));
      ABSL_RETURN_IF_ERROR(engine_.models().Release(request.hold()));
      return Serialize(v1::UnloadModelResponse(), *out);
    });
  }

  Reactor* ListModels(Context* context, const ByteBuffer* /*in*/, ByteBuffer* out) override {
    return Answer("ListModels", context, [&] {
      v1::ListModelsResponse response;
      for (const auto& listing : engine_.models().List()) Encode(listing, *response.add_models());
      return Serialize(response, *out);
    });
  }

  Reactor* GetServerInfo(Context* context, const ByteBuffer* /*in*/, ByteBuffer* out) override {
    return Answer("GetServerInfo", context,
                  [&] { return Serialize(EncodeServerInfo(engine_), *out); });
  }

  Reactor* DitForward(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Compute<v1::DitForwardRequest, v1::DitForwardResponse>("DitForward", context, in, out);
  }

  grpc::ServerWriteReactor<ByteBuffer>* Denoise(Context* context, const ByteBuffer* in) override {
    auto* const stream = new StreamReactor();
    auto on_step = [stream](int64_t done, int64_t steps) {
      v1::DenoiseResponse response;
      response.mutable_progress()->set_steps_done(static_cast<int32_t>(done));
      response.mutable_progress()->set_steps(static_cast<int32_t>(steps));
      if (ByteBuffer out; Serialize(response, out).ok()) stream->Send(out);
    };
    auto reply = [this, context, stream](Outcome outcome) {
      ByteBuffer out;
      const grpc::Status status =
          Respond<v1::DenoiseResponse>("Denoise", context, std::move(outcome), out);
      if (status.ok()) stream->Send(out);
      stream->End(status);
    };
    Submit<v1::DenoiseRequest>(context, *in, reply, on_step);
    return stream;
  }

  Reactor* Decode(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Compute<v1::DecodeRequest, v1::DecodeResponse>("Decode", context, in, out);
  }

  Reactor* DitDoubleBlocks(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Compute<v1::DitDoubleBlocksRequest, v1::DitDoubleBlocksResponse>("DitDoubleBlocks",
                                                                            context, in, out);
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

  Reactor* Conv(Context* context, const ByteBuffer* in, ByteBuffer* out) override {
    return Compute<v1::ConvRequest, v1::ConvResponse>("Conv", context, in, out);
  }

 private:
  // A call that needs no worker.
  template <class Work>
  Reactor* Answer(std::string_view method, Context* context, const Work& work) {
    Reactor* const reactor = context->DefaultReactor();
    reactor->Finish(Conclude(method, context->client_metadata(), {Guarded(work)}, metrics_));
    return reactor;
  }

  // Runs `submit`, which queues a call, and tells the caller if trying again could help.
  template <class Work>
  absl::Status Admit(Context* context, const Work& submit) {
    if (!started_) return absl::UnavailableError("the server is still starting");
    absl::Status status = Guarded(submit);
    if (IsBusy(status)) context->AddTrailingMetadata("grpc-retry-pushback-ms", "10");
    return status;
  }

  // A compute call with one response.
  template <class Request, class Response>
  Reactor* Compute(std::string_view method, Context* context, const ByteBuffer* in,
                   ByteBuffer* out) {
    Reactor* const reactor = context->DefaultReactor();
    Submit<Request>(context, *in, [this, method, context, reactor, out](Outcome outcome) {
      reactor->Finish(Respond<Response>(method, context, std::move(outcome), *out));
    });
    return reactor;
  }

  // Decodes and queues the call on this thread; a worker runs it. Either calls `reply`, once.
  template <class Request>
  void Submit(Context* context, const ByteBuffer& in, const std::function<void(Outcome)>& reply,
              const decltype(Call::on_step)& on_step = nullptr) {
    const absl::Status accepted = Admit(context, [&]() -> absl::Status {
      Request request;
      ABSL_RETURN_IF_ERROR(Parse(in, request));
      ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Call> call, ternd::Decode(request, engine_));
      call->request_bytes = static_cast<int64_t>(in.Length());
      call->is_abandoned = [context] { return context->IsCancelled(); };
      if (on_step) call->on_step = on_step;
      return engine_.Submit(std::move(call), reply);
    });
    if (!accepted.ok()) reply({accepted});
  }

  // Fills `out` if the call succeeded, and concludes it.
  template <class Response>
  grpc::Status Respond(std::string_view method, Context* context, Outcome outcome,
                       ByteBuffer& out) {
    if (outcome.status.ok()) {
      outcome.status = Guarded([&] {
        Response response;
        Encode(outcome, *response.mutable_report(), *response.mutable_output());
        return Serialize(response, out);
      });
    }
    return Conclude(method, context->client_metadata(), outcome, metrics_);
  }

  Engine& engine_;
  Metrics& metrics_;
  const std::atomic<bool>& started_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewTerndService(Engine& engine, Metrics& metrics,
                                               const std::atomic<bool>& started) {
  return std::make_unique<Service>(engine, metrics, started);
}

}  // namespace ternd
