#include "server/models/single_blocks.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/ops/rotation.h"

namespace ternd {
namespace {

// What every block of a stack shares, in F32.
struct Shared {
  Tensor stream, shift, scale, gate, cos, sin;
};

absl::Status ValidateBlock(const SingleBlock& block, const std::string& field, int64_t width,
                           int64_t head_dim) {
  const int64_t mlp_width = block.out.columns - width;
  if (block.out.rows != width || mlp_width <= 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s.out has shape [%d, %d]; it must be [width, width + mlp_width] = [%d, more than %d]",
        field, block.out.rows, block.out.columns, width, width));
  }
  const int64_t proj_rows = 3 * width + 2 * mlp_width;
  if (block.proj.rows != proj_rows || block.proj.columns != width) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s.proj has shape [%d, %d]; it must be [3 * width + 2 * mlp_width, width] = [%d, %d]",
        field, block.proj.rows, block.proj.columns, proj_rows, width));
  }
  ABSL_RETURN_IF_ERROR(
      ExpectShape(field + ".norm_q", block.norm_q.shape, {head_dim}, "[head_dim]"));
  return ExpectShape(field + ".norm_k", block.norm_k.shape, {head_dim}, "[head_dim]");
}

// q, k, v, mlp = proj * modulate(norm(stream));  stream += gate * out * [attend(q, k, v), mlp].
absl::Status RunBlock(Backend& backend, const SingleBlocksOp& op, const Shared& shared,
                      const SingleBlock& block) {
  const Matrix stream = shared.stream.AsMatrix();
  const int64_t width = stream.columns;
  const int head_dim = static_cast<int>(width / op.num_heads);
  const ResidentWeight& proj = *block.proj.resident;
  const ResidentWeight& out = *block.out.resident;

  Workspace& workspace = backend.workspace();
  const Workspace::Scope scope(workspace);
  const DType dtype = backend.activation_dtype();
  ABSL_ASSIGN_OR_RETURN(const Matrix qkv, workspace.NewMatrix(dtype, stream.rows, 3 * width));
  ABSL_ASSIGN_OR_RETURN(const Matrix joined,
                        workspace.NewMatrix(dtype, stream.rows, out.columns()));
  ABSL_ASSIGN_OR_RETURN(const Tensor norm_q, backend.As(DType::kF32, block.norm_q));
  ABSL_ASSIGN_OR_RETURN(const Tensor norm_k, backend.As(DType::kF32, block.norm_k));

  const NormModulateStep norm{stream, shared.shift.floats(), shared.scale.floats(), op.eps};
  ABSL_ASSIGN_OR_RETURN(const Operand modulated, backend.NormModulate(norm, proj.precision()));

  const QkNormRope qk{
      head_dim, op.eps, norm_q.floats(), norm_k.floats(), shared.cos.floats(), shared.sin.floats()};
  const Matrix mlp = joined.Columns(width, joined.columns - width);
  ABSL_RETURN_IF_ERROR(backend.Project(modulated, proj, QkvMlpEpilogue{qk, qkv, mlp}));

  ABSL_RETURN_IF_ERROR(backend.Attend({
      .q = qkv.Columns(0, width).SplitHeads(op.num_heads),
      .k = qkv.Columns(width, width).SplitHeads(op.num_heads),
      .v = qkv.Columns(2 * width, width).SplitHeads(op.num_heads),
      .out = joined.Columns(0, width).SplitHeads(op.num_heads),
      .scale = 1 / std::sqrt(static_cast<float>(head_dim)),
      .precision = op.precision,
  }));

  ABSL_ASSIGN_OR_RETURN(const Operand branches, backend.Prepare(joined, out.precision()));
  return backend.Project(branches, out, GatedResidualEpilogue{shared.gate.floats(), stream});
}

}  // namespace

absl::Status SingleBlocksOp::Validate() const {
  ABSL_RETURN_IF_ERROR(ExpectRank("h", h.shape, 2, "[tokens, width]"));
  const int64_t tokens = h.shape[0];
  const int64_t width = h.shape[1];
  if (width == 0 || width % TernaryBlock::kWeights != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("h has width %d; it must be a positive multiple of 128", width));
  }
  if (num_heads < 1 || width % num_heads != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "num_heads is %d; it must be positive and divide h's width, %d", num_heads, width));
  }
  const int64_t head_dim = width / num_heads;
  if (head_dim % 2 != 0 || head_dim > kMaxHeadDim) {
    return absl::InvalidArgumentError(
        absl::StrFormat("num_heads is %d, which at width %d gives head_dim %d; head_dim must be "
                        "even and at most %d",
                        num_heads, width, head_dim, kMaxHeadDim));
  }
  if (!std::isnormal(eps) || eps < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("eps is %g; it must be finite and at least 1.2e-38", eps));
  }
  ABSL_RETURN_IF_ERROR(ExpectShape("shift", shift.shape, {width}, "[width]"));
  ABSL_RETURN_IF_ERROR(ExpectShape("scale", scale.shape, {width}, "[width]"));
  ABSL_RETURN_IF_ERROR(ExpectShape("gate", gate.shape, {width}, "[width]"));
  const int64_t table[] = {tokens, head_dim / 2};
  ABSL_RETURN_IF_ERROR(ExpectShape("cos", cos.shape, table, "[tokens, head_dim / 2]"));
  ABSL_RETURN_IF_ERROR(ExpectShape("sin", sin.shape, table, "[tokens, head_dim / 2]"));
  for (size_t i = 0; i < blocks.size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        ValidateBlock(blocks[i], absl::StrFormat("blocks[%d]", i), width, head_dim));
  }
  return absl::OkStatus();
}

absl::Status SingleBlocksOp::CheckSupport(const DeviceInfo& device) const {
  for (const SingleBlock& block : blocks) ABSL_RETURN_IF_ERROR(device.CheckSupport(block.out));
  return absl::OkStatus();
}

Precision SingleBlocksOp::ChoosePrecision(const Device& device, Precision wanted) {
  const int64_t tokens = h.shape[0];
  auto too_wide = [](const SingleBlock& block) { return block.out.columns > kMostFastColumns; };
  const bool within_bounds = tokens >= kFewestFastTokens && std::ranges::none_of(blocks, too_wide);
  const Precision of_weights =
      within_bounds ? device.WeightPrecision(wanted, tokens) : Precision::kAccurate;
  precision = device.AttentionPrecision(of_weights, {tokens, tokens, h.shape[1] / num_heads});
  return of_weights;
}

absl::StatusOr<Tensor> SingleBlocksOp::Run(Backend& backend) const {
  if (h.bytes() == 0 || blocks.empty()) return backend.As(out_dtype, h);
  Shared shared{h, shift, scale, gate, cos, sin};
  for (Tensor* tensor :
       {&shared.stream, &shared.shift, &shared.scale, &shared.gate, &shared.cos, &shared.sin}) {
    ABSL_ASSIGN_OR_RETURN(*tensor, backend.As(DType::kF32, *tensor));
  }
  for (const SingleBlock& block : blocks) {
    ABSL_RETURN_IF_ERROR(RunBlock(backend, *this, shared, block));
  }
  return backend.As(out_dtype, shared.stream);
}

}  // namespace ternd
