#include "tests/kernels/runner.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/hstu_attention.h"
#include "kernels/ops/linear.h"
#include "server/models/single_blocks.h"

namespace ternd::test {

using reference::HostTensor;

Runner::Runner(Device& device, Precision precision)
    : device_(device), precision_(precision), backend_(device.NewBackend().value()) {}

absl::StatusOr<HostTensor> Runner::Run(const LinearInputs& inputs, DType out_dtype) {
  ABSL_RETURN_IF_ERROR(Begin());
  LinearOp op{.out_dtype = out_dtype};
  ABSL_RETURN_IF_ERROR(Place(inputs.x, op.x));
  ABSL_RETURN_IF_ERROR(Place(inputs.weight, op.weight));
  return Finish(op);
}

absl::StatusOr<HostTensor> Runner::Run(const reference::AttentionInputs& inputs, DType out_dtype) {
  ABSL_RETURN_IF_ERROR(Begin());
  AttentionOp op{.layout = inputs.layout,
                 .scale = inputs.scale,
                 .out_dtype = out_dtype,
                 .precision = precision_,
                 .causal = inputs.causal,
                 .mask = inputs.mask,
                 .sequences = inputs.sequences};
  return FinishAttention(inputs, op);
}

absl::StatusOr<HostTensor> Runner::Run(const reference::HstuInputs& inputs, DType out_dtype) {
  ABSL_RETURN_IF_ERROR(Begin());
  HstuAttentionOp op{.seq_offsets = inputs.seq_offsets,
                     .num_targets = inputs.num_targets,
                     .max_seq_len = inputs.max_seq_len,
                     .mask = inputs.mask,
                     .alpha = inputs.alpha,
                     .out_dtype = out_dtype,
                     .precision = precision_};
  if (inputs.attn_scale) {
    ABSL_RETURN_IF_ERROR(Place(*inputs.attn_scale, op.attn_scale.emplace()));
  }
  if (inputs.bias) {
    ABSL_RETURN_IF_ERROR(Place(*inputs.bias, op.bias.emplace()));
  }
  return FinishAttention(inputs, op);
}

absl::StatusOr<HostTensor> Runner::Run(const reference::StackInputs& inputs, DType out_dtype) {
  ABSL_RETURN_IF_ERROR(Begin());
  SingleBlocksOp op{.num_heads = inputs.num_heads, .eps = inputs.eps, .out_dtype = out_dtype};
  ABSL_RETURN_IF_ERROR(Place(inputs.h, op.h));
  op.ChoosePrecision(device_, precision_);  // For the attention; the weights' is forced.
  ABSL_RETURN_IF_ERROR(Place(inputs.shift, op.shift));
  ABSL_RETURN_IF_ERROR(Place(inputs.scale, op.scale));
  ABSL_RETURN_IF_ERROR(Place(inputs.gate, op.gate));
  ABSL_RETURN_IF_ERROR(Place(inputs.cos, op.cos));
  ABSL_RETURN_IF_ERROR(Place(inputs.sin, op.sin));
  for (const reference::Block& host : inputs.blocks) {
    SingleBlock& block = op.blocks.emplace_back();
    ABSL_RETURN_IF_ERROR(Place(host.proj, block.proj));
    ABSL_RETURN_IF_ERROR(Place(host.out, block.out));
    ABSL_RETURN_IF_ERROR(Place(host.norm_q, block.norm_q));
    ABSL_RETURN_IF_ERROR(Place(host.norm_k, block.norm_k));
  }
  return Finish(op);
}

absl::Status Runner::Begin() {
  // Enough for most tests' first call. Later calls poison all that the workspace has grown to.
  constexpr int64_t kLeastPoison = int64_t{4} << 20;
  Workspace& workspace = backend_->workspace();
  const int64_t bytes = std::max(workspace.capacity(), kLeastPoison);
  weights_.clear();
  workspace.Reset();
  // All ones is NaN in each floating-point type, those of 8 bits included.
  Tensor poison = HostTensor{DType::kF32, {bytes / 4}}.Unplaced();
  const absl::Cord ones(std::string(poison.bytes(), '\xff'));
  ABSL_RETURN_IF_ERROR(backend_->Upload(ones, poison));
  ABSL_RETURN_IF_ERROR(backend_->Wait());
  workspace.Reset();
  return absl::OkStatus();
}

absl::Status Runner::Place(const HostTensor& host, Tensor& tensor) {
  tensor = host.Unplaced();
  const absl::Cord bytes = host.Bytes();
  ABSL_RETURN_IF_ERROR(backend_->Upload(bytes, tensor));
  return backend_->Wait();
}

absl::Status Runner::Place(const std::shared_ptr<const HostWeight>& host, Weight& weight) {
  weight = {host->type().rows(), host->type().columns(), host->type().is_ternary()};
  ABSL_RETURN_IF_ERROR(device_.info().CheckSupport(weight));
  ABSL_ASSIGN_OR_RETURN(
      auto resident, device_.LoadWeight(host, weight.ternary ? precision_ : Precision::kAccurate));
  weight.resident = weights_.emplace_back(std::move(resident)).get();
  return absl::OkStatus();
}

template <class Inputs, class Op>
absl::StatusOr<HostTensor> Runner::FinishAttention(const Inputs& inputs, Op& op) {
  ABSL_RETURN_IF_ERROR(Place(inputs.q, op.q));
  ABSL_RETURN_IF_ERROR(Place(inputs.k, op.k));
  ABSL_RETURN_IF_ERROR(Place(inputs.v, op.v));
  return Finish(op);
}

absl::StatusOr<HostTensor> Runner::Fetch(const absl::StatusOr<Tensor>& out) {
  if (!out.ok()) {
    backend_->Wait().IgnoreError();
    return out.status();
  }
  ABSL_ASSIGN_OR_RETURN(const absl::Cord bytes, backend_->Download(*out));
  return HostTensor::FromBytes(*out, bytes);
}

}  // namespace ternd::test
