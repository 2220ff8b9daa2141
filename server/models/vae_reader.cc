// VaeWeights::Read(): from a checkpoint's tensors to the decoder's layers.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/models/vae_weights.h"

namespace ternd {
namespace {

constexpr int64_t kColours = 3;
constexpr int64_t kPatchSide = 2;
constexpr int kMostLevels = 8;  // A token is then 256 pixels wide.

// The names that differ between the two conventions.
struct Naming {
  std::string_view post_quant, before_attention, attention, after_attention, norm_out;
  std::string_view attention_norm, q, k, v, attention_out;
  std::string_view levels, resnets, shortcut, upsample;
  bool counts_down;  // Level 0 is the last to run.
};

constexpr Naming kDiffusers{
    .post_quant = "post_quant_conv",
    .before_attention = "decoder.mid_block.resnets.0.",
    .attention = "decoder.mid_block.attentions.0.",
    .after_attention = "decoder.mid_block.resnets.1.",
    .norm_out = "decoder.conv_norm_out",
    .attention_norm = "group_norm",
    .q = "to_q",
    .k = "to_k",
    .v = "to_v",
    .attention_out = "to_out.0",
    .levels = "decoder.up_blocks.",
    .resnets = "resnets.",
    .shortcut = "conv_shortcut",
    .upsample = "upsamplers.0.conv",
    .counts_down = false,
};

constexpr Naming kBfl{
    .post_quant = "decoder.post_quant_conv",
    .before_attention = "decoder.mid.block_1.",
    .attention = "decoder.mid.attn_1.",
    .after_attention = "decoder.mid.block_2.",
    .norm_out = "decoder.norm_out",
    .attention_norm = "norm",
    .q = "q",
    .k = "k",
    .v = "v",
    .attention_out = "proj_out",
    .levels = "decoder.up.",
    .resnets = "block.",
    .shortcut = "nin_shortcut",
    .upsample = "upsample.conv",
    .counts_down = true,
};

template <class T>
T ReadAt(const void* data, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

float ValueAt(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return ReadAt<float>(data, index);
  if (dtype == DType::kF16) return static_cast<float>(ReadAt<_Float16>(data, index));
  return std::bit_cast<float>(uint32_t{ReadAt<uint16_t>(data, index)} << 16);
}

std::vector<float> Values(const void* data, DType dtype, int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = ValueAt(data, dtype, i);
  return values;
}

std::vector<float> WeightValues(const VaeLayer& layer) {
  return Values(layer.weight.data(), layer.dtype, std::ssize(layer.weight) / SizeOf(layer.dtype));
}

void SetWeight(const std::vector<float>& values, VaeLayer& layer) {
  layer.dtype = DType::kF32;
  layer.weight.assign(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
}

// From [outputs, inputs, taps] to [outputs, taps, inputs].
template <class Bits>
std::string ChannelsLast(const Tensor& weight, int64_t taps) {
  const int64_t inputs = weight.shape[1];
  std::string bytes(weight.bytes(), 0);
  char* to = bytes.data();
  for (int64_t output = 0; output < weight.shape[0]; ++output) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t input = 0; input < inputs; ++input, to += sizeof(Bits)) {
        const auto bits = ReadAt<Bits>(weight.data, (output * inputs + input) * taps + tap);
        std::memcpy(to, &bits, sizeof(bits));
      }
    }
  }
  return bytes;
}

class Reader {
 public:
  Reader(TensorLookup lookup, const VaeConfig& config)
      : lookup_(lookup), config_(config), names_(Has(kBfl.norm_out) ? kBfl : kDiffusers) {}

  absl::StatusOr<VaeWeights> Read() {
    VaeWeights vae{.norm_groups = config_.norm_groups};
    ABSL_ASSIGN_OR_RETURN(vae.unpack, AddUnpack());
    ABSL_ASSIGN_OR_RETURN(vae.conv_in, Add("decoder.conv_in", 3));
    ABSL_ASSIGN_OR_RETURN(vae.before_attention, AddResnet(names_.before_attention));
    ABSL_ASSIGN_OR_RETURN(vae.attention_qkv, AddQkv());
    ABSL_ASSIGN_OR_RETURN(vae.attention_out,
                          Add(absl::StrCat(names_.attention, names_.attention_out), 1, width_));
    ABSL_ASSIGN_OR_RETURN(vae.after_attention, AddResnet(names_.after_attention));
    const int levels = CountLevels();
    for (int i = 0; i < levels; ++i) {
      ABSL_ASSIGN_OR_RETURN(vae.levels.emplace_back(),
                            AddLevel(names_.counts_down ? levels - 1 - i : i, i + 1 < levels));
    }
    ABSL_ASSIGN_OR_RETURN(vae.conv_out,
                          AddNormed(std::string(names_.norm_out), "decoder.conv_out", 3, kColours));
    vae.layers = std::move(layers_);
    return vae;
  }

 private:
  // Either tensor counts, so that the lack of the other is reported.
  bool Has(std::string_view module) const {
    return !absl::IsNotFound(lookup_(absl::StrCat(module, ".weight")).status()) ||
           !absl::IsNotFound(lookup_(absl::StrCat(module, ".bias")).status());
  }

  absl::StatusOr<Tensor> Find(const std::string& name) const {
    absl::StatusOr<Tensor> tensor = lookup_(name);
    if (absl::IsNotFound(tensor.status())) {
      return absl::InvalidArgumentError(absl::StrFormat("the VAE has no tensor %s", name));
    }
    ABSL_RETURN_IF_ERROR(tensor.status());
    for (int64_t i = 0, count = tensor->shape.elements(); i < count; ++i) {
      if (!std::isfinite(ValueAt(tensor->data, tensor->dtype, i))) {
        return absl::InvalidArgumentError(
            absl::StrFormat("%s has a value that is not finite, at element %d", name, i));
      }
    }
    return tensor;
  }

  absl::StatusOr<std::vector<float>> ReadVector(const std::string& name, int64_t size) const {
    ABSL_ASSIGN_OR_RETURN(const Tensor tensor, Find(name));
    ABSL_RETURN_IF_ERROR(ExpectShape(name, tensor.shape, {size}, "[channels]"));
    return Values(tensor.data, tensor.dtype, size);
  }

  // A square convolution that keeps the image's size. Channels that are not given may be any.
  absl::StatusOr<VaeLayer> ReadLayer(const std::string& module, int64_t side,
                                     std::optional<int64_t> inputs,
                                     std::optional<int64_t> outputs) const {
    const std::string name = module + ".weight";
    ABSL_ASSIGN_OR_RETURN(const Tensor weight, Find(name));
    const Shape& shape = weight.shape;
    if (shape.rank() < 2 || shape.elements() == 0) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s has shape %v; it must be [outputs, inputs, %d, %d], and not empty",
                          name, shape, side, side));
    }
    const int64_t sizes[] = {outputs.value_or(shape[0]), inputs.value_or(shape[1]), side, side};
    // diffusers keeps the attention's projections as matrices.
    ABSL_RETURN_IF_ERROR(side == 1 && shape.rank() == 2
                             ? ExpectShape(name, shape, {sizes[0], sizes[1]}, "[outputs, inputs]")
                             : ExpectShape(name, shape, sizes, "[outputs, inputs, height, width]"));
    const ConvAxis axis{.kernel = side, .padding = side / 2};
    VaeLayer layer{{.inputs = sizes[1], .outputs = sizes[0], .axes = {{}, axis, axis}},
                   weight.dtype};
    layer.weight = weight.dtype == DType::kF32 ? ChannelsLast<uint32_t>(weight, side * side)
                                               : ChannelsLast<uint16_t>(weight, side * side);
    ABSL_ASSIGN_OR_RETURN(layer.bias, ReadVector(module + ".bias", sizes[0]));
    return layer;
  }

  absl::Status ReadNorm(const std::string& module, VaeLayer& layer) const {
    const int64_t channels = layer.convolution.inputs;
    ABSL_ASSIGN_OR_RETURN(layer.norm_weight, ReadVector(module + ".weight", channels));
    ABSL_ASSIGN_OR_RETURN(layer.norm_bias, ReadVector(module + ".bias", channels));
    if (channels % config_.norm_groups == 0) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrFormat("%s.weight has %d channels, which do not split into the VAE's %d groups",
                        module, channels, config_.norm_groups));
  }

  size_t Add(VaeLayer layer) {
    layers_.push_back(std::move(layer));
    return layers_.size() - 1;
  }

  // The layer that comes next, and so takes `width_` channels.
  absl::StatusOr<size_t> Add(const std::string& module, int64_t side,
                             std::optional<int64_t> outputs = std::nullopt) {
    ABSL_ASSIGN_OR_RETURN(VaeLayer layer, ReadLayer(module, side, width_, outputs));
    width_ = layer.convolution.outputs;
    return Add(std::move(layer));
  }

  absl::StatusOr<size_t> AddNormed(const std::string& norm, const std::string& module, int64_t side,
                                   std::optional<int64_t> outputs = std::nullopt) {
    ABSL_ASSIGN_OR_RETURN(const size_t index, Add(module, side, outputs));
    ABSL_RETURN_IF_ERROR(ReadNorm(norm, layers_[index]));
    return index;
  }

  absl::StatusOr<VaeWeights::Resnet> AddResnet(std::string_view prefix) {
    auto member = [&](std::string_view name) { return absl::StrCat(prefix, name); };
    const int64_t inputs = width_;
    VaeWeights::Resnet resnet{};
    ABSL_ASSIGN_OR_RETURN(resnet.first, AddNormed(member("norm1"), member("conv1"), 3));
    ABSL_ASSIGN_OR_RETURN(resnet.second, AddNormed(member("norm2"), member("conv2"), 3, width_));
    if (width_ != inputs) {
      ABSL_ASSIGN_OR_RETURN(VaeLayer layer, ReadLayer(member(names_.shortcut), 1, inputs, width_));
      resnet.shortcut = Add(std::move(layer));
    }
    return resnet;
  }

  // The three projections as one.
  absl::StatusOr<size_t> AddQkv() {
    VaeLayer qkv{{.inputs = width_, .outputs = 3 * width_}};
    std::vector<float> weight;
    for (const std::string_view name : {names_.q, names_.k, names_.v}) {
      ABSL_ASSIGN_OR_RETURN(const VaeLayer part,
                            ReadLayer(absl::StrCat(names_.attention, name), 1, width_, width_));
      const std::vector<float> values = WeightValues(part);
      weight.insert(weight.end(), values.begin(), values.end());
      qkv.bias.insert(qkv.bias.end(), part.bias.begin(), part.bias.end());
    }
    SetWeight(weight, qkv);
    ABSL_RETURN_IF_ERROR(ReadNorm(absl::StrCat(names_.attention, names_.attention_norm), qkv));
    return Add(std::move(qkv));
  }

  // Channel 4c + 2dy + dx of a token is channel c of its pixel (dy, dx). With two taps and padding
  // of one, a single row gives two, and row dy comes from tap 1 - dy alone.
  absl::StatusOr<size_t> AddUnpack() {
    ABSL_ASSIGN_OR_RETURN(const VaeLayer mix,
                          ReadLayer(std::string(names_.post_quant), 1, std::nullopt, std::nullopt));
    const int64_t latents = mix.convolution.inputs;
    const int64_t channels = kPatchSide * kPatchSide * latents;
    width_ = mix.convolution.outputs;
    VaeLayer layer{{.inputs = channels,
                    .outputs = kPatchSide * width_,
                    .axes = {{}, {.kernel = kPatchSide, .padding = 1}, {}}}};
    const std::vector<float> mixing = WeightValues(mix);
    std::vector<float> weight(layer.convolution.outputs * kPatchSide * channels);
    for (int64_t output = 0; output < width_; ++output) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        const int64_t c = channel / 4, dy = channel / 2 % 2, dx = channel % 2;
        weight[((dx * width_ + output) * kPatchSide + 1 - dy) * channels + channel] =
            mixing[output * latents + c];
      }
    }
    SetWeight(weight, layer);
    for (int dx = 0; dx < kPatchSide; ++dx) {
      layer.bias.insert(layer.bias.end(), mix.bias.begin(), mix.bias.end());
    }

    ABSL_ASSIGN_OR_RETURN(layer.norm_bias, ReadVector("bn.running_mean", channels));
    ABSL_ASSIGN_OR_RETURN(layer.norm_weight, ReadVector("bn.running_var", channels));
    for (float& value : layer.norm_weight) {
      if (value < 0) return absl::InvalidArgumentError("bn.running_var has a negative value");
      value = std::sqrt(value + config_.batch_norm_eps);
    }
    return Add(std::move(layer));
  }

  std::string ResnetPrefix(int level, int index) const {
    return absl::StrCat(names_.levels, level, ".", names_.resnets, index, ".");
  }

  bool HasResnet(int level, int index) const {
    const std::string prefix = ResnetPrefix(level, index);
    return Has(prefix + "norm1") || Has(prefix + "norm2");
  }

  int CountLevels() const {
    int levels = kMostLevels;
    while (levels > 1 && !HasResnet(levels - 1, 0)) --levels;
    return levels;
  }

  absl::StatusOr<VaeWeights::Level> AddLevel(int number, bool upsamples) {
    VaeWeights::Level level;
    for (int i = 0; i == 0 || HasResnet(number, i); ++i) {
      ABSL_ASSIGN_OR_RETURN(level.resnets.emplace_back(), AddResnet(ResnetPrefix(number, i)));
    }
    const std::string upsample = absl::StrCat(names_.levels, number, ".", names_.upsample);
    if (upsamples) {
      ABSL_ASSIGN_OR_RETURN(level.upsample, Add(upsample, 3, width_));
      layers_.back().convolution.upsample = true;
    } else if (Has(upsample)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the VAE has %s.weight, but no level after it", upsample));
    }
    return level;
  }

  TensorLookup lookup_;
  VaeConfig config_;
  const Naming& names_;
  std::vector<VaeLayer> layers_;
  int64_t width_ = 0;  // The channels of the image that the next layer takes.
};

}  // namespace

absl::StatusOr<VaeWeights> VaeWeights::Read(TensorLookup lookup, const VaeConfig& config) {
  if (config.norm_groups < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("norm_num_groups is %d; it must be positive", config.norm_groups));
  }
  if (!std::isfinite(config.batch_norm_eps) || config.batch_norm_eps < 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "batch_norm_eps is %g; it must be finite and not negative", config.batch_norm_eps));
  }
  return Reader(lookup, config).Read();
}

}  // namespace ternd
