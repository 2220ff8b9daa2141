#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/core/allocator.h"
#include "kernels/core/device.h"
#include "kernels/core/image_steps.h"
#include "kernels/core/tensor.h"
#include "kernels/core/weight.h"

// The weights of FLUX.2's VAE decoder, on the host and on a device.
namespace ternd {

// A checkpoint's tensor by name, or NotFound. Its `data` is in host memory, need not be aligned,
// and must last until the next look-up.
using TensorLookup = absl::FunctionRef<absl::StatusOr<Tensor>(std::string_view name)>;

// What the tensors do not say. The defaults are those of both published decoders.
struct VaeConfig {
  int64_t norm_groups = 32;      // diffusers' `norm_num_groups`.
  float batch_norm_eps = 1e-4F;  // Its `batch_norm_eps`.
};

// A convolution, and the norm before it if it has one.
struct VaeLayer {
  Convolution convolution;
  DType dtype = DType::kF32;
  std::string weight;  // Of that type, with channels last.
  std::vector<float> bias, norm_weight, norm_bias;
};

// The decoder's structure. A layer is named by its index in `layers`.
struct VaeWeights {
  struct Resnet {
    size_t first, second;
    std::optional<size_t> shortcut;
  };

  // The layers at one resolution.
  struct Level {
    std::vector<Resnet> resnets;
    std::optional<size_t> upsample;  // All but the last have one.
  };

  // Takes diffusers' names or BFL's, and every size from the tensors. Returns InvalidArgument,
  // naming the tensor, for one that is missing, misshapen or not finite.
  static absl::StatusOr<VaeWeights> Read(TensorLookup lookup, const VaeConfig& config = {});

  int64_t token_channels() const { return layers[unpack].convolution.inputs; }  // 128 in FLUX.2.
  int64_t token_side() const { return int64_t{1} << levels.size(); }            // In pixels: 16.
  int64_t attention_width() const { return layers[attention_out].convolution.inputs; }

  int64_t host_bytes() const;

  // As Device::WeightBytes() and Device::LoadWeight(), so that a cache can hold the whole decoder
  // as one weight, for both precisions. The result is a ResidentVae.
  int64_t ResidentBytes(const Device& device) const;
  absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(Device& device) const;

  int64_t norm_groups = 0;
  std::vector<VaeLayer> layers;

  // Undoes the batch norm and the 2x2 patches, and applies `post_quant_conv`. It takes each row
  // of tokens as an image of height 1, and gives two rows with two pixels to a token.
  size_t unpack = 0;
  size_t conv_in = 0;
  Resnet before_attention{};
  size_t attention_qkv = 0, attention_out = 0;
  Resnet after_attention{};
  std::vector<Level> levels;
  size_t conv_out = 0;
};

// Every layer of a decoder in one block of a device's memory.
class ResidentVae final : public ResidentWeight {
 public:
  struct Layer {
    const std::byte* filter;
    const float *bias, *norm_weight, *norm_bias;  // The last two are null without a norm.
  };

  ResidentVae(const VaeWeights& host, Buffer memory, std::vector<Layer> layers)
      : ResidentWeight(host.layers[host.conv_out].convolution.outputs, host.token_channels(),
                       Precision::kAccurate),
        memory_(std::move(memory)),
        layers_(std::move(layers)) {}

  const Layer& layer(size_t index) const { return layers_[index]; }

 private:
  Buffer memory_;
  std::vector<Layer> layers_;
};

}  // namespace ternd
