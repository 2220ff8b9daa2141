#include "server/models/blocks.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/ops/rotation.h"

namespace ternd {
namespace {

// The steps of a block on a run of the stream's tokens. The matrices that they take have a row for
// every token of the stream.
class Tokens {
 public:
  Tokens(Backend& backend, const BlockStream& stream, int64_t first, int64_t count)
      : backend_(backend), stream_(stream), first_(first), count_(count) {}

  // q, k, v, gate, value = weight * modulate(norm(stream)), finished as QkvMlpEpilogue says.
  template <class Norms>
  absl::Status ProjectIn(const Modulation& modulation, const Weight& weight, const Norms& norms,
                         const Matrix& qkv, const Matrix& mlp) const {
    if (count_ == 0) return absl::OkStatus();
    const Workspace::Scope scope(backend_.workspace());
    ABSL_ASSIGN_OR_RETURN(const Tensor norm_q, backend_.As(DType::kF32, norms.norm_q));
    ABSL_ASSIGN_OR_RETURN(const Tensor norm_k, backend_.As(DType::kF32, norms.norm_k));
    const int head_dim = static_cast<int>(stream_.values.columns / stream_.num_heads);
    const int64_t angle = first_ * (head_dim / 2);
    const QkNormRope qk{head_dim,        stream_.eps,         norm_q.floats(),
                        norm_k.floats(), stream_.cos + angle, stream_.sin + angle};
    const NormModulateStep norm{Own(stream_.values), modulation.shift, modulation.scale,
                                stream_.eps};
    ABSL_ASSIGN_OR_RETURN(const Operand x,
                          backend_.NormModulate(norm, weight.resident->precision()));
    return backend_.Project(x, *weight.resident, QkvMlpEpilogue{qk, Own(qkv), Own(mlp)});
  }

  // stream += gate * weight * branch.
  absl::Status ProjectOut(const Modulation& modulation, const Weight& weight,
                          const Matrix& branch) const {
    if (count_ == 0) return absl::OkStatus();
    const Workspace::Scope scope(backend_.workspace());
    ABSL_ASSIGN_OR_RETURN(const Operand x,
                          backend_.Prepare(Own(branch), weight.resident->precision()));
    return backend_.Project(x, *weight.resident,
                            GatedResidualEpilogue{modulation.gate, Own(stream_.values)});
  }

 private:
  Matrix Own(const Matrix& all) const { return all.Rows(first_, count_); }

  Backend& backend_;
  const BlockStream& stream_;
  int64_t first_, count_;
};

absl::StatusOr<Matrix> NewActivations(Backend& backend, const BlockStream& stream,
                                      int64_t columns) {
  return backend.workspace().NewMatrix(backend.activation_dtype(), stream.values.rows, columns);
}

absl::Status Attend(Backend& backend, const BlockStream& stream, const Matrix& qkv,
                    const Matrix& out) {
  auto heads = [&](int64_t part) {
    return qkv.Columns(part * out.columns, out.columns).SplitHeads(stream.num_heads);
  };
  return backend.Attend({.q = heads(0),
                         .k = heads(1),
                         .v = heads(2),
                         .out = out.SplitHeads(stream.num_heads),
                         .scale = 1 / std::sqrt(static_cast<float>(heads(0).dim)),
                         .precision = stream.precision});
}

absl::Status ExpectWeight(const std::string& field, const Weight& weight, int64_t rows,
                          int64_t columns, std::string_view meaning) {
  return ExpectShape(field, *Shape::Make(field, {weight.rows, weight.columns}), {rows, columns},
                     meaning);
}

template <class Norms>
absl::Status ValidateNorms(const Norms& norms, const std::string& field, int64_t head_dim) {
  ABSL_RETURN_IF_ERROR(
      ExpectShape(field + ".norm_q", norms.norm_q.shape, {head_dim}, "[head_dim]"));
  return ExpectShape(field + ".norm_k", norms.norm_k.shape, {head_dim}, "[head_dim]");
}

absl::Status ValidateOneStream(const DoubleBlock::Stream& weights, const std::string& field,
                               int64_t width, int64_t head_dim) {
  const int64_t mlp_width = weights.mlp_out.columns;
  ABSL_RETURN_IF_ERROR(
      ExpectWeight(field + ".qkv", weights.qkv, 3 * width, width, "[3 * width, width]"));
  ABSL_RETURN_IF_ERROR(ExpectWeight(field + ".out", weights.out, width, width, "[width, width]"));
  ABSL_RETURN_IF_ERROR(
      ExpectWeight(field + ".mlp_out", weights.mlp_out, width, mlp_width, "[width, mlp_width]"));
  ABSL_RETURN_IF_ERROR(ExpectWeight(field + ".mlp_in", weights.mlp_in, 2 * mlp_width, width,
                                    "[2 * mlp_width, width]"));
  return ValidateNorms(weights, field, head_dim);
}

std::vector<Weight> WeightsOf(absl::Span<const SingleBlock> singles,
                              absl::Span<const DoubleBlock> doubles) {
  std::vector<Weight> weights;
  for (const SingleBlock& block : singles) weights.insert(weights.end(), {block.proj, block.out});
  for (const DoubleBlock& block : doubles) {
    for (const DoubleBlock::Stream* own : {&block.text, &block.image}) {
      weights.insert(weights.end(), {own->qkv, own->out, own->mlp_in, own->mlp_out});
    }
  }
  return weights;
}

}  // namespace

// q, k, v, mlp = proj * modulate(norm(stream));  stream += gate * out * [attend(q, k, v), mlp].
absl::Status BlockStream::Run(Backend& backend, const SingleBlock& block,
                              const Modulation& modulation) const {
  const int64_t width = values.columns;
  const Tokens all(backend, *this, 0, values.rows);
  const Workspace::Scope scope(backend.workspace());
  ABSL_ASSIGN_OR_RETURN(const Matrix qkv, NewActivations(backend, *this, 3 * width));
  ABSL_ASSIGN_OR_RETURN(const Matrix joined, NewActivations(backend, *this, block.out.columns));
  const Matrix mlp = joined.Columns(width, joined.columns - width);

  ABSL_RETURN_IF_ERROR(all.ProjectIn(modulation, block.proj, block, qkv, mlp));
  ABSL_RETURN_IF_ERROR(Attend(backend, *this, qkv, joined.Columns(0, width)));
  return all.ProjectOut(modulation, block.out, joined);
}

// Each stream projects its q, k and v, all attend together, and then each adds its result and runs
// its MLP.
absl::Status BlockStream::Run(Backend& backend, const DoubleBlock& block,
                              const DoubleModulation& text, const DoubleModulation& image) const {
  struct Side {
    Tokens tokens;
    const DoubleBlock::Stream& weights;
    const DoubleModulation& modulation;
  };
  const Side sides[] = {
      {{backend, *this, 0, text_tokens}, block.text, text},
      {{backend, *this, text_tokens, values.rows - text_tokens}, block.image, image}};
  const int64_t width = values.columns;
  const Workspace::Scope scope(backend.workspace());
  ABSL_ASSIGN_OR_RETURN(const Matrix qkv, NewActivations(backend, *this, 3 * width));
  ABSL_ASSIGN_OR_RETURN(const Matrix attended, NewActivations(backend, *this, width));
  const Matrix none = qkv.Columns(0, 0);

  for (const auto& [tokens, weights, modulation] : sides) {
    ABSL_RETURN_IF_ERROR(tokens.ProjectIn(modulation.attention, weights.qkv, weights, qkv, none));
  }
  ABSL_RETURN_IF_ERROR(Attend(backend, *this, qkv, attended));
  for (const auto& [tokens, weights, modulation] : sides) {
    ABSL_RETURN_IF_ERROR(tokens.ProjectOut(modulation.attention, weights.out, attended));
    const Workspace::Scope mlp_scope(backend.workspace());
    ABSL_ASSIGN_OR_RETURN(const Matrix mlp,
                          NewActivations(backend, *this, weights.mlp_out.columns));
    ABSL_RETURN_IF_ERROR(tokens.ProjectIn(modulation.mlp, weights.mlp_in, weights, none, mlp));
    ABSL_RETURN_IF_ERROR(tokens.ProjectOut(modulation.mlp, weights.mlp_out, mlp));
  }
  return absl::OkStatus();
}

absl::Status ValidateStream(const Shape& h, int64_t num_heads, float eps, const Shape& cos,
                            const Shape& sin) {
  ABSL_RETURN_IF_ERROR(ExpectRank("h", h, 2, "[tokens, width]"));
  const int64_t width = h[1];
  if (width == 0 || width % TernaryBlock::kWeights != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("h has width %d; it must be a positive multiple of 128", width));
  }
  if (num_heads < 1 || width % num_heads != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "num_heads is %d; it must be positive and divide h's width, %d", num_heads, width));
  }
  const int64_t head_dim = width / num_heads;
  if (head_dim % 2 != 0 || head_dim > BlockStream::kMaxHeadDim) {
    return absl::InvalidArgumentError(
        absl::StrFormat("num_heads is %d, which at width %d gives head_dim %d; head_dim must be "
                        "even and at most %d",
                        num_heads, width, head_dim, BlockStream::kMaxHeadDim));
  }
  if (!std::isnormal(eps) || eps < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("eps is %g; it must be finite and at least 1.2e-38", eps));
  }
  const int64_t table[] = {h[0], head_dim / 2};
  ABSL_RETURN_IF_ERROR(ExpectShape("cos", cos, table, "[tokens, head_dim / 2]"));
  return ExpectShape("sin", sin, table, "[tokens, head_dim / 2]");
}

absl::Status ValidateBlock(const SingleBlock& block, const std::string& field, int64_t width,
                           int64_t head_dim) {
  const int64_t mlp_width = block.out.columns - width;
  if (block.out.rows != width || mlp_width <= 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s.out has shape [%d, %d]; it must be [width, width + mlp_width] = [%d, more than %d]",
        field, block.out.rows, block.out.columns, width, width));
  }
  ABSL_RETURN_IF_ERROR(ExpectWeight(field + ".proj", block.proj, 3 * width + 2 * mlp_width, width,
                                    "[3 * width + 2 * mlp_width, width]"));
  return ValidateNorms(block, field, head_dim);
}

absl::Status ValidateBlock(const DoubleBlock& block, const std::string& field, int64_t width,
                           int64_t head_dim) {
  ABSL_RETURN_IF_ERROR(ValidateOneStream(block.text, field + ".text", width, head_dim));
  return ValidateOneStream(block.image, field + ".image", width, head_dim);
}

absl::Status CheckBlockSupport(const DeviceInfo& device, absl::Span<const SingleBlock> singles,
                               absl::Span<const DoubleBlock> doubles) {
  for (const Weight& weight : WeightsOf(singles, doubles)) {
    ABSL_RETURN_IF_ERROR(device.CheckSupport(weight));
  }
  return absl::OkStatus();
}

BlockPrecision ChooseBlockPrecision(const Device& device, Precision wanted, int64_t tokens,
                                    int64_t head_dim, absl::Span<const SingleBlock> singles,
                                    absl::Span<const DoubleBlock> doubles) {
  auto takes_8_bits = [](const Weight& weight) {
    return weight.ternary && weight.columns <= kMostFastColumns;
  };
  const bool within_bounds = tokens >= BlockStream::kFewestFastTokens &&
                             std::ranges::all_of(WeightsOf(singles, doubles), takes_8_bits);
  const Precision weights =
      within_bounds ? device.WeightPrecision(wanted, tokens) : Precision::kAccurate;
  return {weights, device.AttentionPrecision(weights, {tokens, tokens, head_dim})};
}

}  // namespace ternd
