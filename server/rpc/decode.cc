#include "server/rpc/decode.h"

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/conv.h"
#include "kernels/ops/hstu_attention.h"
#include "kernels/ops/linear.h"
#include "server/models/double_blocks.h"
#include "server/models/single_blocks.h"
#include "server/rpc/binder.h"

namespace ternd {
namespace {

absl::StatusOr<Causal> DecodeCausal(v1::Causal causal) {
  if (causal == v1::CAUSAL_UNSPECIFIED) return Causal::kNone;
  if (causal == v1::CAUSAL_SQUARE || causal == v1::CAUSAL_TOP_LEFT) return Causal::kTopLeft;
  if (causal == v1::CAUSAL_BOTTOM_RIGHT) return Causal::kBottomRight;
  return UnknownValue("causal", causal, "CAUSAL_SQUARE, CAUSAL_TOP_LEFT or CAUSAL_BOTTOM_RIGHT");
}

template <class Message, class Norms>
absl::Status BindNorms(const std::string& field, const Message& source, Binder& binder,
                       Norms& norms) {
  ABSL_RETURN_IF_ERROR(binder.Bind(field + ".norm_q", source.norm_q(), norms.norm_q));
  return binder.Bind(field + ".norm_k", source.norm_k(), norms.norm_k);
}

absl::Status BindBlock(const std::string& field, const v1::SingleBlock& source, Binder& binder,
                       SingleBlock& block) {
  ABSL_RETURN_IF_ERROR(binder.Bind(field + ".proj", source.proj(), block.proj));
  ABSL_RETURN_IF_ERROR(binder.Bind(field + ".out", source.out(), block.out));
  return BindNorms(field, source, binder, block);
}

absl::Status BindStream(const std::string& field, const v1::DoubleBlock::Stream& source,
                        Binder& binder, DoubleBlock::Stream& stream) {
  ABSL_RETURN_IF_ERROR(binder.Bind(field + ".qkv", source.qkv(), stream.qkv));
  ABSL_RETURN_IF_ERROR(binder.Bind(field + ".out", source.out(), stream.out));
  ABSL_RETURN_IF_ERROR(binder.Bind(field + ".mlp_in", source.mlp_in(), stream.mlp_in));
  ABSL_RETURN_IF_ERROR(binder.Bind(field + ".mlp_out", source.mlp_out(), stream.mlp_out));
  return BindNorms(field, source, binder, stream);
}

absl::Status BindBlock(const std::string& field, const v1::DoubleBlock& source, Binder& binder,
                       DoubleBlock& block) {
  ABSL_RETURN_IF_ERROR(BindStream(field + ".text", source.text(), binder, block.text));
  return BindStream(field + ".image", source.image(), binder, block.image);
}

// All but the modulation.
template <class Request, class Op>
absl::Status BindStack(const Request& request, Binder& binder, Op& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("h", request.h(), op.h));
  ABSL_RETURN_IF_ERROR(binder.Bind("cos", request.cos(), op.cos));
  ABSL_RETURN_IF_ERROR(binder.Bind("sin", request.sin(), op.sin));
  op.num_heads = request.num_heads();
  if (request.has_eps()) op.eps = request.eps();
  ABSL_RETURN_IF_ERROR(
      ExpectAtMost("blocks", request.blocks_size(), TransformerConfig::kMaxBlocks));
  op.blocks.resize(request.blocks_size());
  for (int i = 0; i < request.blocks_size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        BindBlock(absl::StrCat("blocks[", i, "]"), request.blocks(i), binder, op.blocks[i]));
  }
  return absl::OkStatus();
}

absl::Status BindSingleBlocks(const v1::DitSingleBlocksRequest& request, Binder& binder,
                              SingleBlocksOp& op) {
  ABSL_RETURN_IF_ERROR(BindStack(request, binder, op));
  ABSL_RETURN_IF_ERROR(binder.Bind("shift", request.shift(), op.shift));
  ABSL_RETURN_IF_ERROR(binder.Bind("scale", request.scale(), op.scale));
  return binder.Bind("gate", request.gate(), op.gate);
}

absl::Status BindDoubleBlocks(const v1::DitDoubleBlocksRequest& request, Binder& binder,
                              DoubleBlocksOp& op) {
  ABSL_RETURN_IF_ERROR(BindStack(request, binder, op));
  op.text_tokens = request.text_tokens();
  ABSL_RETURN_IF_ERROR(
      binder.Bind("text_modulation", request.text_modulation(), op.text_modulation));
  return binder.Bind("image_modulation", request.image_modulation(), op.image_modulation);
}

template <class Request, class Op>
absl::Status BindQkv(const Request& request, Binder& binder, Op& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("q", request.q(), op.q));
  ABSL_RETURN_IF_ERROR(binder.Bind("k", request.k(), op.k));
  return binder.Bind("v", request.v(), op.v);
}

absl::Status BindAttention(const v1::AttentionRequest& request, Binder& binder, AttentionOp& op) {
  ABSL_RETURN_IF_ERROR(BindQkv(request, binder, op));
  if (!v1::AttentionLayout_IsValid(request.layout())) {
    return UnknownValue("layout", request.layout(),
                        "ATTENTION_LAYOUT_BHSD or ATTENTION_LAYOUT_BSHD");
  }
  if (request.layout() == v1::ATTENTION_LAYOUT_BSHD) op.layout = AttentionLayout::kBshd;
  if (request.has_scale()) op.scale = request.scale();
  ABSL_ASSIGN_OR_RETURN(op.causal, DecodeCausal(request.causal()));
  op.equal_lengths = request.causal() == v1::CAUSAL_SQUARE;
  if (request.has_mask()) {
    ABSL_RETURN_IF_ERROR(Binder::Bind("mask", request.mask(), op.mask.emplace()));
  }
  op.sequences = {.seq_offsets = {request.seq_offsets().begin(), request.seq_offsets().end()},
                  .key_offsets = {request.key_offsets().begin(), request.key_offsets().end()},
                  .key_lengths = {request.key_lengths().begin(), request.key_lengths().end()}};
  return absl::OkStatus();
}

absl::Status BindHstu(const v1::HstuAttentionRequest& request, Binder& binder,
                      HstuAttentionOp& op) {
  ABSL_RETURN_IF_ERROR(BindQkv(request, binder, op));
  op.seq_offsets.assign(request.seq_offsets().begin(), request.seq_offsets().end());
  op.num_targets.assign(request.num_targets().begin(), request.num_targets().end());
  op.max_seq_len = request.max_seq_len();
  op.mask = {.causal = !request.has_causal() || request.causal(),
             .contextual_seq_len = request.contextual_seq_len(),
             .max_attn_len = request.max_attn_len(),
             .min_full_attn_seq_len = request.min_full_attn_seq_len()};
  if (request.has_alpha()) op.alpha = request.alpha();
  if (request.has_attn_scale()) {
    ABSL_RETURN_IF_ERROR(binder.Bind("attn_scale", request.attn_scale(), op.attn_scale.emplace()));
  }
  return request.has_bias() ? binder.Bind("bias", request.bias(), op.bias.emplace())
                            : absl::OkStatus();
}

absl::Status BindLinear(const v1::LinearRequest& request, Binder& binder, LinearOp& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("x", request.x(), op.x));
  return binder.Bind("weight", request.weight(), op.weight);
}

absl::Status BindConv(const v1::ConvRequest& request, Binder& binder, ConvOp& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("x", request.x(), op.x));
  ABSL_RETURN_IF_ERROR(binder.Bind("weight", request.weight(), op.weight));
  op.stride.assign(request.stride().begin(), request.stride().end());
  op.padding.assign(request.padding().begin(), request.padding().end());
  op.dilation.assign(request.dilation().begin(), request.dilation().end());
  if (request.has_groups()) op.groups = request.groups();
  return request.has_bias() ? binder.Bind("bias", request.bias(), op.bias.emplace())
                            : absl::OkStatus();
}

}  // namespace

Decoded Decode(const v1::DitSingleBlocksRequest& request, Engine& engine) {
  return BindCall(request, engine, BindSingleBlocks);
}

Decoded Decode(const v1::DitDoubleBlocksRequest& request, Engine& engine) {
  return BindCall(request, engine, BindDoubleBlocks);
}

Decoded Decode(const v1::AttentionRequest& request, Engine& engine) {
  return BindCall(request, engine, BindAttention);
}

Decoded Decode(const v1::HstuAttentionRequest& request, Engine& engine) {
  return BindCall(request, engine, BindHstu);
}

Decoded Decode(const v1::LinearRequest& request, Engine& engine) {
  return BindCall(request, engine, BindLinear);
}

Decoded Decode(const v1::ConvRequest& request, Engine& engine) {
  return BindCall(request, engine, BindConv);
}

absl::StatusOr<WeightType> Decode(const v1::WeightType& type) {
  ABSL_ASSIGN_OR_RETURN(const WeightFormat format, ParseWeightFormat(type.format()));
  return WeightType::Make(format, type.shape());
}

}  // namespace ternd
