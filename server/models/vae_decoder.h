#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"
#include "kernels/core/weight.h"
#include "server/models/vae_weights.h"

namespace ternd {

enum class PixelFormat : uint8_t {
  // [height, width, 3] of `out_dtype`. Black is -1 and white is 1, and nothing is clamped.
  kFloat,
  // The bytes of [height, width, 3], as EncodePng() takes them. A Tensor has no type for bytes, so
  // they come as the F32 words [height * width * 3 / 4].
  kRgb8,
};

// FLUX.2's VAE decoder, from the transformer's latents to pixels. The methods are as in
// AttentionOp.
struct VaeDecodeOp {
  // In pixels. The attention's time grows with the fourth power of it.
  static constexpr int64_t kMaxSide = 4096;

  std::shared_ptr<const VaeWeights> vae;
  Weight weight;   // Its `resident` is what vae->Load() returned for the backend's device.
  Tensor latents;  // [rows * columns of tokens, channels], row by row.
  int64_t height = 0, width = 0;  // In pixels.
  PixelFormat format = PixelFormat::kFloat;
  DType out_dtype = DType::kF32;

  absl::Status Validate() const;
  absl::Status CheckSupport(const DeviceInfo& device) const;
  absl::StatusOr<Shape> ResultShape() const;
  static Precision ChoosePrecision(const Device& /*device*/, Precision /*wanted*/) {
    return Precision::kAccurate;
  }
  absl::StatusOr<Tensor> Run(Backend& backend) const;
};

}  // namespace ternd
