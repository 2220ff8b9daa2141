#include "kernels/cuda/attention/attend.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "kernels/cuda/convert.h"
#include "kernels/cuda/sm90/attention.h"
#include "kernels/ops/visibility.h"

namespace ternd::cuda {
namespace {

// Dense heads like `x`, with a `dim` that the kernels take.
absl::StatusOr<Heads> NewPadded(const Heads& x, DType dtype, Workspace& workspace) {
  const int64_t dim = RoundUp(x.dim, kHeadDimMultiple);
  ABSL_ASSIGN_OR_RETURN(const Matrix rows,
                        workspace.NewMatrix(dtype, x.batch * x.heads * x.tokens, dim));
  return Heads{rows.data,      dtype, x.batch, x.heads, x.tokens, dim, x.heads * x.tokens * dim,
               x.tokens * dim, dim};
}

// Replaces `x`, if need be, with a copy of `sign * x` in `dtype` that the kernels can read. Returns
// the steps that bring it back to its size, if it needs any.
absl::StatusOr<const float*> MakeReadable(Heads& x, DType dtype, float sign, Workspace& workspace,
                                          const Queue& queue) {
  if (x.dtype == dtype && sign > 0 && x.dim % kHeadDimMultiple == 0) return nullptr;
  ConvertArgs args{.from = x, .sign = sign};
  ABSL_ASSIGN_OR_RETURN(args.to, NewPadded(x, dtype, workspace));
  x = args.to;
  if (args.from.dtype != DType::kF32 || dtype != DType::kF16) {
    ABSL_RETURN_IF_ERROR(LaunchConvert(args, queue));
    return nullptr;
  }
  ABSL_ASSIGN_OR_RETURN(float* const steps,
                        workspace.NewArray<float>(x.batch * x.heads * x.tokens));
  ABSL_RETURN_IF_ERROR(LaunchNarrow(args, steps, queue));
  return steps;
}

absl::Status MakeInputsReadable(AttentionArgs& args, bool fast, Workspace& workspace,
                                const Queue& queue) {
  AttendStep& step = args.step;
  // BF16 needs no steps, and is precise enough for what is to be rounded to 8 bits.
  const DType for_f32 = fast ? DType::kBF16 : DType::kF16;
  const DType dtype = step.q.dtype == DType::kF32 ? for_f32 : step.q.dtype;
  const float sign = step.scale < 0 ? -1 : 1;
  step.scale = std::abs(step.scale);
  ABSL_ASSIGN_OR_RETURN(args.steps.q, MakeReadable(step.q, dtype, sign, workspace, queue));
  ABSL_ASSIGN_OR_RETURN(args.steps.k, MakeReadable(step.k, dtype, 1, workspace, queue));
  ABSL_ASSIGN_OR_RETURN(args.steps.v, MakeReadable(step.v, dtype, 1, workspace, queue));
  return absl::OkStatus();
}

absl::Status Plan(AttentionArgs& args, TileShape tile, Workspace& workspace, Workspace& staging,
                  const Queue& queue) {
  ABSL_ASSIGN_OR_RETURN(const PlannedAttention planned,
                        PlanAttention(args.step, tile, queue.multiprocessors));
  AttentionPlan& plan = args.plan = planned.plan;
  if (!planned.runs.empty()) {
    const auto count = std::ssize(planned.runs);
    ABSL_ASSIGN_OR_RETURN(TaskRun* const pinned, staging.NewArray<TaskRun>(count));
    ABSL_ASSIGN_OR_RETURN(TaskRun* const runs, workspace.NewArray<TaskRun>(count));
    std::ranges::copy(planned.runs, pinned);
    ABSL_RETURN_IF_ERROR(LaunchFetch(pinned, runs, count * int64_t{sizeof(TaskRun)}, queue));
    plan.many_runs = runs;
  }
  ABSL_ASSIGN_OR_RETURN(args.partials.rows,
                        workspace.NewArray<float>(plan.partials * tile.channels));
  ABSL_ASSIGN_OR_RETURN(args.partials.levels, workspace.NewArray<double>(plan.partials));
  if (args.step.mask.data != nullptr) {
    ABSL_ASSIGN_OR_RETURN(args.mask, CutMask(args.step, plan, workspace, queue));
  }
  return absl::OkStatus();
}

}  // namespace

bool HasFastAttention(const AttentionSize& size) {
  return size.plain && size.head_dim == sm90::QuantizedKv::kDim;
}

absl::Status Attend(const AttendStep& step, Workspace& workspace, Workspace& staging,
                    const Queue& queue) {
  const Workspace::Scope scope(workspace);
  const bool plain = SeesEveryKey(step) && step.v.dim == step.q.dim;
  const bool fast = step.precision == Precision::kFast &&
                    HasFastAttention({step.q.tokens, step.k.tokens, step.q.dim, plain});
  AttentionArgs args{step};
  // No sequence is longer, so this changes nothing but that they fit the kernels' 32 bits.
  HstuMask& mask = args.step.hstu.mask;
  for (int64_t* length :
       {&mask.contextual_seq_len, &mask.max_attn_len, &mask.min_full_attn_seq_len}) {
    *length = std::min(*length, step.k.tokens);
  }
  ABSL_RETURN_IF_ERROR(MakeInputsReadable(args, fast, workspace, queue));
  const bool padded = step.out.dim != args.step.v.dim;
  if (padded) {
    ABSL_ASSIGN_OR_RETURN(args.step.out, NewPadded(step.out, step.out.dtype, workspace));
  }

  const auto accurate_kernel = step.hstu.enabled ? sm90::HstuKernel : sm90::SoftmaxKernel;
  const AttentionKernel kernel = fast ? sm90::FastKernel(args) : accurate_kernel(args);
  ABSL_RETURN_IF_ERROR(Plan(args, kernel.tile, workspace, staging, queue));
  if (fast) {
    ABSL_ASSIGN_OR_RETURN(args.quantized_kv,
                          sm90::QuantizeKv(args.step.k, args.step.v, workspace, queue));
  }
  ABSL_RETURN_IF_ERROR(kernel.launch(args, queue));
  if (args.plan.partials > 0) {
    ABSL_RETURN_IF_ERROR(LaunchMerge(args, queue));
  }
  return padded ? LaunchConvert({args.step.out, step.out}, queue) : absl::OkStatus();
}

}  // namespace ternd::cuda
