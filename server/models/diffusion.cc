#include "server/models/diffusion.h"

#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {
namespace {

absl::Status ValidateLatents(std::string_view field, const Tensor& latents,
                             const TransformerOp& op) {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, op.ResultShape());
  return ExpectShape(field, latents.shape, shape.sizes(), "[height / 16 * width / 16, channels]");
}

absl::Status ValidateSigma(std::string_view field, double sigma) {
  if (sigma >= 0 && sigma <= 1) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %g; it must be from 0 to 1", field, sigma));
}

}  // namespace

absl::Status DitForwardOp::Validate() const {
  ABSL_RETURN_IF_ERROR(TransformerOp::Validate());
  ABSL_RETURN_IF_ERROR(ValidateLatents("latents", latents, *this));
  return ValidateSigma("sigma", sigma);
}

absl::StatusOr<Tensor> DitForwardOp::Run(Backend& backend) const {
  ABSL_ASSIGN_OR_RETURN(TransformerPass pass, TransformerPass::Begin(backend, *this, {sigma}));
  ABSL_RETURN_IF_ERROR(backend.Convert(latents.AsMatrix(), pass.latents()));
  ABSL_ASSIGN_OR_RETURN(const Matrix velocity, pass.Velocity(0));
  return pass.Result(velocity);
}

absl::Status DenoiseOp::Validate() const {
  ABSL_RETURN_IF_ERROR(TransformerOp::Validate());
  if (sigmas.empty() && (steps < 1 || steps > kMaxSteps)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("steps is %d; it must be from 1 to %d", steps, kMaxSteps));
  }
  if (sigmas.size() == 1 || std::ssize(sigmas) > kMaxSteps + 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("sigmas has %d entries; it must have one more than the steps, from 2 to %d",
                        sigmas.size(), kMaxSteps + 1));
  }
  for (size_t i = 0; i < sigmas.size(); ++i) {
    ABSL_RETURN_IF_ERROR(ValidateSigma(absl::StrFormat("sigmas[%d]", i), sigmas[i]));
  }
  return noise ? ValidateLatents("noise", *noise, *this) : absl::OkStatus();
}

absl::StatusOr<Tensor> DenoiseOp::Run(Backend& backend) const {
  const std::vector<double> levels =
      sigmas.empty() ? Schedule(steps, Images().front().tokens()) : sigmas;
  const int64_t count = std::ssize(levels) - 1;
  ABSL_ASSIGN_OR_RETURN(TransformerPass pass,
                        TransformerPass::Begin(backend, *this, absl::Span(levels.data(), count)));
  ABSL_RETURN_IF_ERROR(noise ? backend.Convert(noise->AsMatrix(), pass.latents())
                             : backend.FillNoise(seed, pass.latents()));
  for (int64_t step = 0; step < count; ++step) {
    ABSL_RETURN_IF_ERROR(pass.Advance(step, levels[step + 1] - levels[step]));
    ABSL_RETURN_IF_ERROR(backend.Wait());
    on_step(step + 1, count);
  }
  return pass.Result(pass.latents());
}

}  // namespace ternd
