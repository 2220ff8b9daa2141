// Decode(), for the calls on a whole model.
#include <functional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/models/diffusion.h"
#include "server/models/png.h"
#include "server/models/vae_decoder.h"
#include "server/rpc/binder.h"
#include "server/rpc/decode.h"

namespace ternd {
namespace {

template <class Request>
absl::Status BindTransformer(const Request& request, Binder& binder, TransformerOp& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("text", request.text(), op.text));
  ABSL_RETURN_IF_ERROR(
      ExpectAtMost("references", request.references_size(), TransformerOp::kMaxReferences));
  op.references.resize(request.references_size());
  for (int i = 0; i < request.references_size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        binder.Bind(absl::StrCat("references[", i, "]"), request.references(i), op.references[i]));
  }
  op.height = request.height();
  op.width = request.width();
  if (request.has_guidance()) op.guidance = request.guidance();
  ABSL_ASSIGN_OR_RETURN(const auto model, binder.models().Find(request.model()));
  binder.call().Bind(*model, op.model);
  return absl::OkStatus();
}

absl::Status BindForward(const v1::DitForwardRequest& request, Binder& binder, DitForwardOp& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("latents", request.latents(), op.latents));
  op.sigma = request.sigma();
  return BindTransformer(request, binder, op);
}

absl::Status BindDenoise(const v1::DenoiseRequest& request, Binder& binder, DenoiseOp& op) {
  ABSL_RETURN_IF_ERROR(BindTransformer(request, binder, op));
  if (request.has_steps()) op.steps = request.steps();
  op.sigmas.assign(request.sigmas().begin(), request.sigmas().end());
  op.seed = request.seed();
  return request.has_noise() ? binder.Bind("noise", request.noise(), op.noise.emplace())
                             : absl::OkStatus();
}

// Gives the result of PixelFormat::kRgb8 its true type and shape.
absl::Status FinishPixels(int64_t height, int64_t width, bool png, Outcome& outcome) {
  outcome.is_bytes = true;
  std::vector<int64_t> sizes = {height, width, 3};
  if (png) {
    ABSL_ASSIGN_OR_RETURN(outcome.bytes, EncodePng(outcome.bytes.Flatten(), height, width));
    sizes = {std::ssize(outcome.bytes)};
  }
  ABSL_ASSIGN_OR_RETURN(outcome.shape, Shape::Make("the result", sizes));
  return absl::OkStatus();
}

absl::Status BindDecoder(const v1::DecodeRequest& request, Binder& binder, VaeDecodeOp& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("latents", request.latents(), op.latents));
  ABSL_ASSIGN_OR_RETURN(const auto model, binder.models().Find(request.model()));
  if (model->decoder == nullptr) {
    return absl::FailedPreconditionError(
        "the model has no VAE; put a vae/ folder beside its transformer, and load it again");
  }
  binder.call().Bind(model->decoder, op.weight);
  op.vae = model->decoder->decoder;
  op.height = request.height();
  op.width = request.width();
  if (request.options().out_dtype() == v1::DATA_TYPE_UNSPECIFIED) {
    op.format = PixelFormat::kRgb8;
    binder.call().finish = std::bind_front(FinishPixels, op.height, op.width, request.png());
  } else if (request.png()) {
    return absl::InvalidArgumentError("a PNG has bytes; leave out png or options.out_dtype");
  }
  return absl::OkStatus();
}

}  // namespace

Decoded Decode(const v1::DitForwardRequest& request, Engine& engine) {
  return BindCall(request, engine, BindForward);
}

Decoded Decode(const v1::DenoiseRequest& request, Engine& engine) {
  return BindCall(request, engine, BindDenoise);
}

Decoded Decode(const v1::DecodeRequest& request, Engine& engine) {
  return BindCall(request, engine, BindDecoder);
}

}  // namespace ternd
