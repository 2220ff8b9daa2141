#include "server/rpc/decode.h"

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/hstu_attention.h"
#include "kernels/ops/linear.h"
#include "server/models/single_blocks.h"
#include "server/rpc/wire.h"

namespace ternd {
namespace {

// Twenty times as many as the largest FLUX.2 has.
constexpr int kMaxBlocks = 1024;

absl::Status UnknownValue(std::string_view field, int value, std::string_view choices) {
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d; it must be %s", field, value, choices));
}

absl::StatusOr<DType> DecodeDType(std::string_view field, v1::DataType dtype) {
  if (dtype == v1::DATA_TYPE_F32) return DType::kF32;
  if (dtype == v1::DATA_TYPE_F16) return DType::kF16;
  if (dtype == v1::DATA_TYPE_BF16) return DType::kBF16;
  return UnknownValue(field, dtype, "DATA_TYPE_F32, DATA_TYPE_F16 or DATA_TYPE_BF16");
}

absl::Status ExpectBytes(std::string_view field, const v1::Tensor& source, const Shape& shape,
                         std::string_view type, int64_t bytes) {
  if (std::cmp_equal(source.data().size(), bytes)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s.data has %d bytes; shape %v in %s takes %d",
                                                    field, source.data().size(), shape, type,
                                                    bytes));
}

absl::StatusOr<AttentionMask> DecodeMask(const v1::Tensor& source) {
  if (source.dtype() != v1::DATA_TYPE_BOOL) {
    return UnknownValue("mask.dtype", source.dtype(), "DATA_TYPE_BOOL");
  }
  ABSL_ASSIGN_OR_RETURN(const Shape shape, Shape::Make("mask", source.shape()));
  ABSL_RETURN_IF_ERROR(ExpectBytes("mask", source, shape, "BOOL", shape.elements()));
  return AttentionMask{shape, source.data()};
}

absl::StatusOr<Causal> DecodeCausal(v1::Causal causal) {
  if (causal == v1::CAUSAL_UNSPECIFIED) return Causal::kNone;
  if (causal == v1::CAUSAL_SQUARE || causal == v1::CAUSAL_TOP_LEFT) return Causal::kTopLeft;
  if (causal == v1::CAUSAL_BOTTOM_RIGHT) return Causal::kBottomRight;
  return UnknownValue("causal", causal, "CAUSAL_SQUARE, CAUSAL_TOP_LEFT or CAUSAL_BOTTOM_RIGHT");
}

// Binds the fields of a request to those of a call's op.
class Binder {
 public:
  Binder(Call& call, WeightStore& store) : call_(call), store_(store) {}

  absl::Status Bind(std::string_view field, const v1::Tensor& source, Tensor& tensor) {
    ABSL_ASSIGN_OR_RETURN(tensor.dtype, DecodeDType(absl::StrCat(field, ".dtype"), source.dtype()));
    ABSL_ASSIGN_OR_RETURN(tensor.shape, Shape::Make(field, source.shape()));
    ABSL_RETURN_IF_ERROR(
        ExpectBytes(field, source, tensor.shape, Name(tensor.dtype), tensor.bytes()));
    call_.Bind(source.data(), tensor);
    return absl::OkStatus();
  }

  absl::Status Bind(std::string_view field, std::string_view handle, Weight& weight) {
    absl::StatusOr<WeightLease> lease = store_.Lease(handle);
    if (!lease.ok()) {
      return {lease.status().code(), absl::StrCat(field, ": ", lease.status().message())};
    }
    call_.Bind(*std::move(lease), weight);
    return absl::OkStatus();
  }

 private:
  Call& call_;
  WeightStore& store_;
};

absl::Status DecodeOp(const v1::DitSingleBlocksRequest& request, Binder& binder,
                      SingleBlocksOp& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("h", request.h(), op.h));
  ABSL_RETURN_IF_ERROR(binder.Bind("shift", request.shift(), op.shift));
  ABSL_RETURN_IF_ERROR(binder.Bind("scale", request.scale(), op.scale));
  ABSL_RETURN_IF_ERROR(binder.Bind("gate", request.gate(), op.gate));
  ABSL_RETURN_IF_ERROR(binder.Bind("cos", request.cos(), op.cos));
  ABSL_RETURN_IF_ERROR(binder.Bind("sin", request.sin(), op.sin));
  op.num_heads = request.num_heads();
  if (request.has_eps()) op.eps = request.eps();

  if (request.blocks_size() > kMaxBlocks) {
    return absl::InvalidArgumentError(absl::StrFormat("blocks has %d entries; the most is %d",
                                                      request.blocks_size(), kMaxBlocks));
  }
  op.blocks.resize(request.blocks_size());
  for (int i = 0; i < request.blocks_size(); ++i) {
    auto field = [i](std::string_view name) { return absl::StrCat("blocks[", i, "].", name); };
    const v1::SingleBlock& source = request.blocks(i);
    SingleBlock& block = op.blocks[i];
    ABSL_RETURN_IF_ERROR(binder.Bind(field("proj"), source.proj(), block.proj));
    ABSL_RETURN_IF_ERROR(binder.Bind(field("out"), source.out(), block.out));
    ABSL_RETURN_IF_ERROR(binder.Bind(field("norm_q"), source.norm_q(), block.norm_q));
    ABSL_RETURN_IF_ERROR(binder.Bind(field("norm_k"), source.norm_k(), block.norm_k));
  }
  return absl::OkStatus();
}

template <class Request, class Op>
absl::Status BindQkv(const Request& request, Binder& binder, Op& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("q", request.q(), op.q));
  ABSL_RETURN_IF_ERROR(binder.Bind("k", request.k(), op.k));
  return binder.Bind("v", request.v(), op.v);
}

absl::Status DecodeOp(const v1::AttentionRequest& request, Binder& binder, AttentionOp& op) {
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
    ABSL_ASSIGN_OR_RETURN(op.mask, DecodeMask(request.mask()));
  }
  op.sequences = {.seq_offsets = {request.seq_offsets().begin(), request.seq_offsets().end()},
                  .key_offsets = {request.key_offsets().begin(), request.key_offsets().end()},
                  .key_lengths = {request.key_lengths().begin(), request.key_lengths().end()}};
  return absl::OkStatus();
}

absl::Status DecodeOp(const v1::HstuAttentionRequest& request, Binder& binder,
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

absl::Status DecodeOp(const v1::LinearRequest& request, Binder& binder, LinearOp& op) {
  ABSL_RETURN_IF_ERROR(binder.Bind("x", request.x(), op.x));
  return binder.Bind("weight", request.weight(), op.weight);
}

absl::Status DecodeOptions(const v1::CallOptions& options, Call& call) {
  if (!v1::Precision_IsValid(options.precision())) {
    return UnknownValue("options.precision", options.precision(),
                        "PRECISION_ACCURATE or PRECISION_FAST");
  }
  if (options.precision() == v1::PRECISION_FAST) call.wanted_precision = Precision::kFast;
  call.out_dtype = call.main_input().dtype;
  if (options.out_dtype() != v1::DATA_TYPE_UNSPECIFIED) {
    ABSL_ASSIGN_OR_RETURN(call.out_dtype, DecodeDType("options.out_dtype", options.out_dtype()));
  }
  return absl::OkStatus();
}

absl::Status ExpectResultFits(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, call.ResultShape());
  const int64_t bytes = Tensor{call.out_dtype, shape}.bytes();
  if (bytes <= kMaxResultBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the result, %v in %s, would take %d bytes; a response holds at most %d, so split the call",
      shape, Name(call.out_dtype), bytes, kMaxResultBytes));
}

template <class Op, class Request>
absl::StatusOr<std::unique_ptr<Call>> DecodeCall(const Request& request, WeightStore& store) {
  auto call = std::make_unique<OpCall<Op>>();
  Binder binder(*call, store);
  ABSL_RETURN_IF_ERROR(DecodeOp(request, binder, call->op));
  ABSL_RETURN_IF_ERROR(DecodeOptions(request.options(), *call));
  ABSL_RETURN_IF_ERROR(call->Validate());
  ABSL_RETURN_IF_ERROR(ExpectResultFits(*call));
  return call;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Call>> Decode(const v1::DitSingleBlocksRequest& request,
                                             WeightStore& store) {
  return DecodeCall<SingleBlocksOp>(request, store);
}

absl::StatusOr<std::unique_ptr<Call>> Decode(const v1::AttentionRequest& request,
                                             WeightStore& store) {
  return DecodeCall<AttentionOp>(request, store);
}

absl::StatusOr<std::unique_ptr<Call>> Decode(const v1::HstuAttentionRequest& request,
                                             WeightStore& store) {
  return DecodeCall<HstuAttentionOp>(request, store);
}

absl::StatusOr<std::unique_ptr<Call>> Decode(const v1::LinearRequest& request, WeightStore& store) {
  return DecodeCall<LinearOp>(request, store);
}

absl::StatusOr<WeightType> Decode(const v1::WeightType& type) {
  ABSL_ASSIGN_OR_RETURN(const WeightFormat format, ParseWeightFormat(type.format()));
  return WeightType::Make(format, type.shape());
}

}  // namespace ternd
