#include "server/models/vae_decoder.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {
namespace {

constexpr float kGroupNormEps = 1e-6F;

// Of the images between layers. BF16 would by itself put the result up to 1.9% off. The step lets
// values reach 1.6e7, and still resolves 1.5e-5.
constexpr DType kFeatureType = DType::kF16;
constexpr float kFeatureStep = 256;

// An image between two layers, and what the next one's norm needs to know of it.
struct Features {
  Image image;
  GroupMoments moments;
};

// One pass through the decoder. The residual stream is updated in place, and moves to the spare
// buffer only when its shape changes, so three buffers serve all the layers.
class Decoder {
 public:
  Decoder(const VaeDecodeOp& op, Backend& backend)
      : op_(op),
        vae_(*op.vae),
        resident_(static_cast<const ResidentVae&>(*op.weight.resident)),
        backend_(backend),
        rows_(op.height / vae_.token_side()),
        columns_(op.width / vae_.token_side()) {}

  absl::Status Run(const Tensor& pixels) {
    ABSL_RETURN_IF_ERROR(AllocateBuffers());
    ABSL_RETURN_IF_ERROR(Unpack());
    ABSL_RETURN_IF_ERROR(Write(StepFor(vae_.conv_in, hidden_), stream_));
    ABSL_RETURN_IF_ERROR(Resnet(vae_.before_attention));
    ABSL_RETURN_IF_ERROR(Attention());
    ABSL_RETURN_IF_ERROR(Resnet(vae_.after_attention));
    for (const VaeWeights::Level& level : vae_.levels) {
      for (const VaeWeights::Resnet& resnet : level.resnets) ABSL_RETURN_IF_ERROR(Resnet(resnet));
      if (level.upsample) {
        ABSL_RETURN_IF_ERROR(Replace(*level.upsample));
      }
    }
    ConvStep last = StepFor(vae_.conv_out, stream_);
    last.out.data = pixels.data;
    last.out.dtype = pixels.dtype;
    last.out.step = 1;
    last.to_bytes = op_.format == PixelFormat::kRgb8;
    return backend_.Convolve(last);
  }

 private:
  // hidden = post_quant_conv(unpatchify(latents * deviation + mean)).
  absl::Status Unpack() {
    const Tensor& latents = op_.latents;
    const Image tokens{latents.data, latents.dtype, rows_, {1, 1, columns_}, latents.shape[1]};
    ConvStep step = StepFor(vae_.unpack, {tokens});
    step.norm.silu = false;
    step.out.data = hidden_.image.data;
    hidden_.image = step.out;
    hidden_.image.batch = 1;
    hidden_.image.size[1] = 2 * rows_;
    hidden_.image.size[2] = 2 * columns_;
    hidden_.image.channels /= 2;
    return backend_.Convolve(step);
  }

  // stream = shortcut(stream) + conv2(silu(norm2(conv1(silu(norm1(stream)))))).
  absl::Status Resnet(const VaeWeights::Resnet& resnet) {
    ABSL_RETURN_IF_ERROR(Write(StepFor(resnet.first, stream_), hidden_));
    if (resnet.shortcut) {
      ABSL_RETURN_IF_ERROR(Replace(*resnet.shortcut));
    }
    return AddToStream(resnet.second);
  }

  // stream += out(attend(q, k, v)), where q, k, v = qkv(norm(stream)). Every pixel is a token.
  absl::Status Attention() {
    const Workspace::Scope scope(backend_.workspace());
    ConvStep step = StepFor(vae_.attention_qkv, stream_);
    step.norm.silu = false;
    ABSL_ASSIGN_OR_RETURN(step.out.data, backend_.workspace().Allocate(step.out.bytes()));
    ABSL_RETURN_IF_ERROR(backend_.Convolve(step));

    const Matrix qkv = step.out.AsMatrix();
    const int64_t width = vae_.attention_width();
    ABSL_RETURN_IF_ERROR(backend_.Attend({
        .q = qkv.Columns(0, width).SplitHeads(1),
        .k = qkv.Columns(width, width).SplitHeads(1),
        .v = qkv.Columns(2 * width, width).SplitHeads(1),
        .out = hidden_.image.AsMatrix().SplitHeads(1),  // The last Resnet() left it in that shape.
        .scale = kFeatureStep * kFeatureStep / std::sqrt(static_cast<float>(width)),
        .precision = Precision::kAccurate,
    }));
    return AddToStream(vae_.attention_out);
  }

  // stream += layer(hidden).
  absl::Status AddToStream(size_t layer) {
    ConvStep step = StepFor(layer, hidden_);
    step.residual = stream_.image.data;
    return Write(step, stream_);
  }

  // stream = layer(stream), for a layer that has no norm.
  absl::Status Replace(size_t layer) {
    const ConvStep step = StepFor(layer, stream_);
    std::swap(stream_.image.data, spare_);
    return Write(step, stream_);
  }

  // A layer with its norm and SiLU, if it has a norm. The result has no memory yet.
  ConvStep StepFor(size_t index, const Features& in) const {
    const Convolution& convolution = vae_.layers[index].convolution;
    const ResidentVae::Layer& layer = resident_.layer(index);
    ConvStep step{.convolution = convolution,
                  .in = in.image,
                  .norm = {layer.norm_weight, layer.norm_bias, in.moments, kGroupNormEps, true},
                  .filter = layer.filter,
                  .bias = layer.bias,
                  .out = convolution.ResultFor(in.image)};
    step.out.dtype = kFeatureType;
    step.out.step = kFeatureStep;
    return step;
  }

  absl::Status Write(ConvStep step, Features& to) {
    step.out.data = to.image.data;
    step.out_moments = to.moments;
    to.image = step.out;
    return backend_.Convolve(step);
  }

  // Follows the stream through its two buffers, to find the most that each holds.
  absl::Status AllocateBuffers() {
    auto outputs = [&](size_t layer) { return vae_.layers[layer].convolution.outputs; };
    int64_t pixels = 4 * rows_ * columns_;
    int64_t hidden = pixels * outputs(vae_.unpack) / 2;
    int64_t stream = pixels * outputs(vae_.conv_in);
    int64_t spare = 0;
    bool swapped = false;
    auto replace = [&](size_t layer) {
      swapped = !swapped;
      int64_t& most = swapped ? spare : stream;
      most = std::max(most, pixels * outputs(layer));
    };
    auto follow = [&](const VaeWeights::Resnet& resnet) {
      hidden = std::max(hidden, pixels * outputs(resnet.first));
      if (resnet.shortcut) replace(*resnet.shortcut);
    };
    follow(vae_.before_attention);
    follow(vae_.after_attention);
    for (const VaeWeights::Level& level : vae_.levels) {
      std::ranges::for_each(level.resnets, follow);
      pixels *= 4;
      if (level.upsample) replace(*level.upsample);
    }

    Workspace& workspace = backend_.workspace();
    const int64_t size = SizeOf(kFeatureType);
    ABSL_ASSIGN_OR_RETURN(hidden_.image.data, workspace.Allocate(hidden * size));
    ABSL_ASSIGN_OR_RETURN(stream_.image.data, workspace.Allocate(stream * size));
    ABSL_ASSIGN_OR_RETURN(spare_, workspace.Allocate(spare * size));
    for (GroupMoments* const moments : {&hidden_.moments, &stream_.moments}) {
      moments->groups = vae_.norm_groups;
      ABSL_ASSIGN_OR_RETURN(moments->data, workspace.NewArray<Moments>(moments->groups));
    }
    return absl::OkStatus();
  }

  const VaeDecodeOp& op_;
  const VaeWeights& vae_;
  const ResidentVae& resident_;
  Backend& backend_;
  int64_t rows_, columns_;  // Of tokens.
  Features stream_, hidden_;
  std::byte* spare_ = nullptr;
};

absl::Status ValidateSide(std::string_view field, int64_t pixels, int64_t token_side) {
  if (pixels > 0 && pixels <= VaeDecodeOp::kMaxSide && pixels % token_side == 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d; it must be a multiple of %d, from %d to %d", field, pixels,
                      token_side, token_side, VaeDecodeOp::kMaxSide));
}

}  // namespace

absl::Status VaeDecodeOp::Validate() const {
  const int64_t side = vae->token_side();
  ABSL_RETURN_IF_ERROR(ValidateSide("height", height, side));
  ABSL_RETURN_IF_ERROR(ValidateSide("width", width, side));
  return ExpectShape("latents", latents.shape,
                     {(height / side) * (width / side), vae->token_channels()},
                     absl::StrFormat("[height / %d * width / %d, channels]", side, side));
}

absl::Status VaeDecodeOp::CheckSupport(const DeviceInfo& device) const {
  if (vae->attention_width() <= device.max_head_dim) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrFormat("the VAE's attention has a head of %d, and %s takes at most %d",
                      vae->attention_width(), device.id, device.max_head_dim));
}

absl::StatusOr<Shape> VaeDecodeOp::ResultShape() const {
  if (format == PixelFormat::kFloat) return Shape::Make("the result", {height, width, 3});
  return Shape::Make("the result", {height * width * 3 / SizeOf(DType::kF32)});
}

absl::StatusOr<Tensor> VaeDecodeOp::Run(Backend& backend) const {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, ResultShape());
  const DType dtype = format == PixelFormat::kFloat ? out_dtype : DType::kF32;
  ABSL_ASSIGN_OR_RETURN(Tensor pixels, backend.workspace().NewTensor(dtype, shape));
  const Workspace::Scope scope(backend.workspace());
  ABSL_RETURN_IF_ERROR(Decoder(*this, backend).Run(pixels));
  // Pixels come from a norm, so what overflows is an image between the layers.
  const absl::Status status = backend.Wait();
  if (absl::IsOutOfRange(status)) {
    return absl::OutOfRangeError(
        "the VAE's activations exceed 1.6e7; latents must be of about unit variance");
  }
  ABSL_RETURN_IF_ERROR(status);
  return pixels;
}

}  // namespace ternd
