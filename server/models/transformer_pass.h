#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/models/embeddings.h"
#include "server/models/transformer.h"

namespace ternd {

// What DitForwardOp and DenoiseOp share. The methods are as in AttentionOp.
struct TransformerOp {
  static constexpr int64_t kTokenSide = 16;  // In pixels, like the next.
  static constexpr int64_t kMaxSide = 4096;
  static constexpr int64_t kMaxReferences = 64;
  static constexpr int64_t kMaxTokens = int64_t{1} << 17;  // Of the text and all images.

  absl::Status Validate() const;
  absl::Status CheckSupport(const DeviceInfo& device) const;
  Precision ChoosePrecision(const Device& device, Precision wanted);
  absl::StatusOr<Shape> ResultShape() const;  // [image tokens, latent channels]

  // The generated image, then the references.
  std::vector<TokenGrid> Images() const;
  int64_t Tokens() const;

  Transformer model;
  Tensor text;                     // [tokens, text channels]
  std::vector<Tensor> references;  // Each [rows, columns, latent channels].
  int64_t height = 0, width = 0;   // In pixels.
  std::optional<float> guidance;   // Counts only if the model has an embedder for it.
  DType out_dtype = DType::kF32;
  Precision precision = Precision::kAccurate;  // Of the attention.
  // Asked before each block. If so, Run() returns Cancelled.
  std::function<bool()> is_abandoned = [] { return false; };
};

// Runs the transformer of a valid op at several noise levels. All that does not depend on the
// latents is computed once, and nothing returns to the host.
class TransformerPass {
 public:
  // What it allocates lasts as long as the workspace's current scope.
  static absl::StatusOr<TransformerPass> Begin(Backend& backend, const TransformerOp& op,
                                               absl::Span<const double> sigmas);

  // The F32 input of the passes, which the caller fills.
  Matrix latents() const { return Generated().Columns(0, op_.model.config.latent_channels); }

  // Each runs the model at `sigmas[step]`. This one returns its velocity, which is as latents().
  absl::StatusOr<Matrix> Velocity(int64_t step);
  // latents += size * velocity.
  absl::Status Advance(int64_t step, double size);

  // Latents or a velocity, as the op's result.
  absl::StatusOr<Tensor> Result(const Matrix& values);

 private:
  TransformerPass(Backend& backend, const TransformerOp& op)
      : backend_(backend), op_(op), model_(op.model) {}

  absl::Status PlaceInputs();
  absl::Status PlaceModulation(absl::Span<const double> sigmas);
  absl::Status Embed(const Transformer::Embedder& embedder, absl::Span<const double> levels,
                     const Epilogue& epilogue);
  absl::Status Run(int64_t step, const Epilogue& epilogue);
  absl::Status BeforeBlock();

  absl::Status Project(const Matrix& x, const Weight& weight, const Epilogue& epilogue);
  absl::StatusOr<Matrix> Linear(const Matrix& x, const Weight& weight);
  absl::StatusOr<Matrix> NewPadded(int64_t rows, int64_t columns);
  absl::StatusOr<Matrix> Upload(std::vector<float> values, int64_t columns);

  Matrix Generated() const { return latents_.Rows(0, op_.Images().front().tokens()); }

  Backend& backend_;
  const TransformerOp& op_;
  Transformer model_;  // With its blocks' norms in place.
  BlockStream stream_{};
  Matrix latents_;  // Of all images, with their channels padded as the weights' are.
  Matrix text_;     // Embedded.
  // A row for each noise level.
  Matrix text_modulation_, image_modulation_, single_modulation_, final_modulation_;
  int64_t unpaced_tokens_ = 0;  // Of the blocks since the last Backend::Pace().
};

}  // namespace ternd
