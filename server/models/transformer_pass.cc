#include "server/models/transformer_pass.h"

#include <cmath>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {
namespace {

const float* Row(const Matrix& matrix, int64_t row) {
  return reinterpret_cast<const float*>(matrix.At(row));
}

absl::Status ValidateSide(std::string_view field, int64_t pixels) {
  constexpr int64_t kStep = TransformerOp::kTokenSide;
  if (pixels >= kStep && pixels <= TransformerOp::kMaxSide && pixels % kStep == 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d; it must be a multiple of %d, from %d to %d", field, pixels, kStep,
                      kStep, TransformerOp::kMaxSide));
}

absl::Status ValidateReference(const Shape& shape, size_t index, int64_t channels) {
  constexpr int64_t kMost = TransformerOp::kMaxSide / TransformerOp::kTokenSide;
  if (shape.rank() == 3 && shape.elements() > 0 && shape[0] <= kMost && shape[1] <= kMost &&
      shape[2] == channels) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "references[%d] has shape %v; it must be [rows, columns, %d], with 1 to %d rows and columns",
      index, shape, channels, kMost));
}

}  // namespace

absl::Status TransformerOp::Validate() const {
  ABSL_RETURN_IF_ERROR(ValidateSide("height", height));
  ABSL_RETURN_IF_ERROR(ValidateSide("width", width));
  const int64_t channels = model.config.text_channels;
  if (text.shape.rank() != 2 || text.shape[0] == 0 || text.shape[1] != channels) {
    return absl::InvalidArgumentError(
        absl::StrFormat("text has shape %v; it must be [tokens, %d], with at least one token",
                        text.shape, channels));
  }
  for (size_t i = 0; i < references.size(); ++i) {
    ABSL_RETURN_IF_ERROR(ValidateReference(references[i].shape, i, model.config.latent_channels));
  }
  if (Tokens() > kMaxTokens) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the text and the images have %d tokens; the most is %d", Tokens(), kMaxTokens));
  }
  if (guidance && !std::isfinite(*guidance)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("guidance is %g; it must be finite", *guidance));
  }
  return absl::OkStatus();
}

absl::Status TransformerOp::CheckSupport(const DeviceInfo& device) const {
  Transformer named = model;
  for (const Transformer::WeightSlot& slot : named.Weights()) {
    ABSL_RETURN_IF_ERROR(device.CheckSupport(*slot.weight));
  }
  return absl::OkStatus();
}

Precision TransformerOp::ChoosePrecision(const Device& device, Precision wanted) {
  const BlockPrecision chosen = ChooseBlockPrecision(
      device, wanted, Tokens(), model.config.head_dim, model.single_blocks, model.double_blocks);
  precision = chosen.attention;
  return chosen.weights;
}

absl::StatusOr<Shape> TransformerOp::ResultShape() const {
  return Shape::Make("the result", {Images().front().tokens(), model.config.latent_channels});
}

std::vector<TokenGrid> TransformerOp::Images() const {
  std::vector<TokenGrid> images = {{height / kTokenSide, width / kTokenSide}};
  for (const Tensor& image : references) images.push_back({image.shape[0], image.shape[1]});
  return images;
}

int64_t TransformerOp::Tokens() const {
  int64_t tokens = text.shape[0];
  for (const TokenGrid& image : Images()) tokens += image.tokens();
  return tokens;
}

absl::StatusOr<TransformerPass> TransformerPass::Begin(Backend& backend, const TransformerOp& op,
                                                       absl::Span<const double> sigmas) {
  TransformerPass pass(backend, op);
  // This comes first, so that a GPU is busy while the host makes the rotary tables.
  ABSL_RETURN_IF_ERROR(pass.PlaceModulation(sigmas));
  ABSL_RETURN_IF_ERROR(pass.PlaceInputs());
  return pass;
}

absl::Status TransformerPass::PlaceModulation(absl::Span<const double> sigmas) {
  const int64_t width = model_.config.width;
  ABSL_ASSIGN_OR_RETURN(const Matrix time, NewPadded(std::ssize(sigmas), width));
  ABSL_RETURN_IF_ERROR(Embed(model_.time, sigmas, StoreEpilogue{time}));
  if (model_.config.has_guidance && op_.guidance) {
    ABSL_ASSIGN_OR_RETURN(const Matrix ones, Upload(std::vector(width, 1.0F), width));
    const std::vector<double> scales(sigmas.size(), *op_.guidance);
    ABSL_RETURN_IF_ERROR(Embed(model_.guidance, scales, GatedResidualEpilogue{Row(ones, 0), time}));
  }
  ABSL_RETURN_IF_ERROR(backend_.Silu(time));
  ABSL_ASSIGN_OR_RETURN(text_modulation_, Linear(time, model_.text_modulation));
  ABSL_ASSIGN_OR_RETURN(image_modulation_, Linear(time, model_.image_modulation));
  ABSL_ASSIGN_OR_RETURN(single_modulation_, Linear(time, model_.single_modulation));
  ABSL_ASSIGN_OR_RETURN(final_modulation_, Linear(time, model_.final_modulation));
  return absl::OkStatus();
}

absl::Status TransformerPass::Embed(const Transformer::Embedder& embedder,
                                    absl::Span<const double> levels, const Epilogue& epilogue) {
  const int64_t columns = embedder.in.columns;
  ABSL_ASSIGN_OR_RETURN(const Matrix waves,
                        Upload(Sinusoids(levels, model_.config.time_channels, columns), columns));
  ABSL_ASSIGN_OR_RETURN(const Matrix hidden, Linear(waves, embedder.in));
  ABSL_RETURN_IF_ERROR(backend_.Silu(hidden));
  return Project(hidden, embedder.out, epilogue);
}

absl::Status TransformerPass::PlaceInputs() {
  const TransformerConfig& config = model_.config;
  Matrix text = op_.text.AsMatrix();
  if (text.columns != model_.text_in.columns) {
    ABSL_ASSIGN_OR_RETURN(text, NewPadded(text.rows, config.text_channels));
    ABSL_RETURN_IF_ERROR(
        backend_.Convert(op_.text.AsMatrix(), text.Columns(0, config.text_channels)));
  }
  ABSL_ASSIGN_OR_RETURN(text_, Linear(text, model_.text_in));

  ABSL_ASSIGN_OR_RETURN(latents_, NewPadded(op_.Tokens() - text.rows, config.latent_channels));
  int64_t first = Generated().rows;
  for (const Tensor& reference : op_.references) {
    const Matrix from = reference.AsMatrix();
    ABSL_RETURN_IF_ERROR(
        backend_.Convert(from, latents_.Rows(first, from.rows).Columns(0, from.columns)));
    first += from.rows;
  }

  Tensor norm{DType::kF32, *Shape::Make("a norm", {config.head_dim}), model_.norms.data};
  for (const Transformer::NormSlot& slot : model_.Norms()) {
    *slot.tensor = norm;
    norm.data += norm.bytes();
  }

  RotaryTables tables = MakeRotaryTables(config, text.rows, op_.Images());
  ABSL_ASSIGN_OR_RETURN(const Matrix cos, Upload(std::move(tables.cos), config.head_dim / 2));
  ABSL_ASSIGN_OR_RETURN(const Matrix sin, Upload(std::move(tables.sin), config.head_dim / 2));
  ABSL_ASSIGN_OR_RETURN(const Matrix values, NewPadded(op_.Tokens(), config.width));
  stream_ = {values,      config.num_heads(), config.eps, Row(cos, 0),
             Row(sin, 0), op_.precision,      text.rows};
  return absl::OkStatus();
}

absl::Status TransformerPass::Run(int64_t step, const Epilogue& epilogue) {
  const int64_t width = model_.config.width;
  const Matrix images = stream_.values.Rows(text_.rows, latents_.rows);
  ABSL_RETURN_IF_ERROR(backend_.Convert(text_, stream_.values.Rows(0, text_.rows)));
  ABSL_RETURN_IF_ERROR(Project(latents_, model_.image_in, StoreEpilogue{images}));

  const auto text = DoubleModulation::At(Row(text_modulation_, step), width);
  const auto image = DoubleModulation::At(Row(image_modulation_, step), width);
  for (const DoubleBlock& block : model_.double_blocks) {
    ABSL_RETURN_IF_ERROR(BeforeBlock());
    ABSL_RETURN_IF_ERROR(stream_.Run(backend_, block, text, image));
  }
  const auto single = Modulation::At(Row(single_modulation_, step), width);
  for (const SingleBlock& block : model_.single_blocks) {
    ABSL_RETURN_IF_ERROR(BeforeBlock());
    ABSL_RETURN_IF_ERROR(stream_.Run(backend_, block, single));
  }

  const Workspace::Scope scope(backend_.workspace());
  const float* const shift = Row(final_modulation_, step);
  const NormModulateStep norm{images.Rows(0, Generated().rows), shift, shift + width, stream_.eps};
  const ResidentWeight& out = *model_.out.resident;
  ABSL_ASSIGN_OR_RETURN(const Operand x, backend_.NormModulate(norm, out.precision()));
  return backend_.Project(x, out, epilogue);
}

absl::Status TransformerPass::BeforeBlock() {
  // Pacing leaves a gap between two kernels, so small blocks share one, every 3 ms or so (H200).
  constexpr int64_t kTokensToAPace = 8192;
  unpaced_tokens_ += stream_.values.rows;
  if (unpaced_tokens_ >= kTokensToAPace) {
    unpaced_tokens_ = 0;
    ABSL_RETURN_IF_ERROR(backend_.Pace());
  }
  return op_.is_abandoned() ? absl::CancelledError("the caller left") : absl::OkStatus();
}

absl::StatusOr<Matrix> TransformerPass::Velocity(int64_t step) {
  ABSL_ASSIGN_OR_RETURN(const Matrix velocity, NewPadded(Generated().rows, latents_.columns));
  ABSL_RETURN_IF_ERROR(Run(step, StoreEpilogue{velocity}));
  return velocity.Columns(0, model_.config.latent_channels);
}

absl::Status TransformerPass::Advance(int64_t step, double size) {
  const Workspace::Scope scope(backend_.workspace());
  ABSL_ASSIGN_OR_RETURN(
      const Matrix gate,
      Upload(std::vector(latents_.columns, static_cast<float>(size)), latents_.columns));
  return Run(step, GatedResidualEpilogue{Row(gate, 0), Generated()});
}

absl::StatusOr<Tensor> TransformerPass::Result(const Matrix& values) {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, op_.ResultShape());
  ABSL_ASSIGN_OR_RETURN(Tensor result, backend_.workspace().NewTensor(op_.out_dtype, shape));
  ABSL_RETURN_IF_ERROR(backend_.Convert(values, result.AsMatrix()));
  return result;
}

absl::Status TransformerPass::Project(const Matrix& x, const Weight& weight,
                                      const Epilogue& epilogue) {
  const Workspace::Scope scope(backend_.workspace());
  ABSL_ASSIGN_OR_RETURN(const Operand operand, backend_.Prepare(x, weight.resident->precision()));
  return backend_.Project(operand, *weight.resident, epilogue);
}

absl::StatusOr<Matrix> TransformerPass::Linear(const Matrix& x, const Weight& weight) {
  ABSL_ASSIGN_OR_RETURN(Matrix out, NewPadded(x.rows, weight.rows));
  ABSL_RETURN_IF_ERROR(Project(x, weight, StoreEpilogue{out}));
  return out;
}

// F32, with zeros after its `columns` up to a multiple of 128. No published model needs any.
absl::StatusOr<Matrix> TransformerPass::NewPadded(int64_t rows, int64_t columns) {
  const int64_t padded = RoundUp(columns, TernaryBlock::kWeights);
  if (padded == columns) return backend_.workspace().NewMatrix(DType::kF32, rows, columns);
  return Upload(std::vector<float>(rows * padded), padded);
}

absl::StatusOr<Matrix> TransformerPass::Upload(std::vector<float> values, int64_t columns) {
  Tensor tensor{DType::kF32, *Shape::Make("a table", {std::ssize(values) / columns, columns})};
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()), tensor.bytes());
  ABSL_RETURN_IF_ERROR(
      backend_.Upload(absl::MakeCordFromExternal(bytes, [owner = std::move(values)] {}), tensor));
  return tensor.AsMatrix();
}

}  // namespace ternd
