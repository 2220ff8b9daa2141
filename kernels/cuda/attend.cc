#include "kernels/cuda/attend.h"

#include <cmath>

#include "absl/status/status_macros.h"
#include "kernels/cuda/convert.h"
#include "kernels/cuda/sm90/attention.h"

namespace ternd::cuda {
namespace {

// Dense heads like `x`, with a `dim` that the kernels take.
absl::StatusOr<Heads> NewPadded(const Heads& x, DType dtype, Workspace& workspace) {
  const int64_t dim = RoundUp(x.dim, sm90::kHeadDimMultiple);
  ABSL_ASSIGN_OR_RETURN(const Matrix rows,
                        workspace.NewMatrix(dtype, x.batch * x.heads * x.tokens, dim));
  return Heads{rows.data,      dtype, x.batch, x.heads, x.tokens, dim, x.heads * x.tokens * dim,
               x.tokens * dim, dim};
}

// Replaces `x`, if need be, with a copy of `sign * x` that the kernels can read. F32 becomes F16,
// and `steps` then gets what brings it back to its size.
absl::Status MakeReadable(Heads& x, float sign, F16Steps& steps, Workspace& workspace,
                          const Queue& queue) {
  const bool narrow = x.dtype == DType::kF32;
  if (!narrow && sign > 0 && x.dim % sm90::kHeadDimMultiple == 0) return absl::OkStatus();
  if (narrow) {
    ABSL_ASSIGN_OR_RETURN(steps.data, workspace.NewArray<float>(steps.Count(x)));
    ABSL_RETURN_IF_ERROR(LaunchF16Steps(x, steps, queue));
  }
  const Heads from = x;
  ABSL_ASSIGN_OR_RETURN(x, NewPadded(from, narrow ? DType::kF16 : from.dtype, workspace));
  return LaunchConvert({from, x, steps, sign}, queue);
}

absl::Status LaunchBest(const sm90::AttentionArgs& args, Precision precision, Workspace& workspace,
                        const Queue& queue) {
  using sm90::QuantizedKv;
  if (precision == Precision::kAccurate || args.q.dim != QuantizedKv::kDim) {
    return sm90::LaunchAttention(args, queue);
  }
  QuantizedKv kv;
  ABSL_ASSIGN_OR_RETURN(kv.tiles,
                        workspace.NewArray<QuantizedKv::Tile>(QuantizedKv::Tiles(args.k)));
  ABSL_RETURN_IF_ERROR(sm90::LaunchQuantizeKv(args.k, args.v, kv, queue));
  return sm90::LaunchAttention(args, kv, queue);
}

}  // namespace

absl::Status Attend(const AttendStep& step, Workspace& workspace, const Queue& queue) {
  const Workspace::Scope scope(workspace);
  sm90::AttentionArgs args{step.q, step.k, step.v, step.out, std::abs(step.scale)};
  // Queries are independent of each other, so each has a step of its own.
  F16Steps q{.per_token = true};
  F16Steps k;
  F16Steps v;
  ABSL_RETURN_IF_ERROR(MakeReadable(args.q, step.scale < 0 ? -1 : 1, q, workspace, queue));
  ABSL_RETURN_IF_ERROR(MakeReadable(args.k, 1, k, workspace, queue));
  ABSL_RETURN_IF_ERROR(MakeReadable(args.v, 1, v, workspace, queue));
  args.steps = {q.data, k.data, v.data};
  if (args.q.dim == step.out.dim) return LaunchBest(args, step.precision, workspace, queue);

  ABSL_ASSIGN_OR_RETURN(args.out, NewPadded(step.out, step.out.dtype, workspace));
  ABSL_RETURN_IF_ERROR(LaunchBest(args, step.precision, workspace, queue));
  return LaunchConvert({args.out, step.out}, queue);
}

}  // namespace ternd::cuda
