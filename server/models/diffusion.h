#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/models/transformer_pass.h"

// The ops on a whole transformer. Their methods are as in AttentionOp.
namespace ternd {

// The velocity of the latents at one noise level.
struct DitForwardOp : TransformerOp {
  absl::Status Validate() const;
  absl::StatusOr<Tensor> Run(Backend& backend) const;

  Tensor latents;  // [image tokens, latent channels], row by row.
  double sigma = 1;
};

// Euler steps along that velocity, from noise to an image's latents.
struct DenoiseOp : TransformerOp {
  static constexpr int64_t kMaxSteps = 1000;

  absl::Status Validate() const;
  absl::StatusOr<Tensor> Run(Backend& backend) const;

  int64_t steps = 4;
  // The noise level before each step, and after the last. If not empty, in place of `steps`.
  std::vector<double> sigmas;
  uint64_t seed = 0;
  std::optional<Tensor> noise;  // In place of the seed's, and shaped as the result.
  // Called once the device has finished a step.
  std::function<void(int64_t done, int64_t steps)> on_step = [](int64_t, int64_t) {};
};

}  // namespace ternd
