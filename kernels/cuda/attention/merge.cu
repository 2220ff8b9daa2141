#include "kernels/cuda/attention/result.cuh"

namespace ternd::cuda {
namespace {

constexpr int kWarps = 8;
static_assert(kMaxParts <= kWarp);

struct Params : AttentionArgs {
  int* f16_overflow;
};

// Each part's share of the whole softmax, in the lane of its number.
__device__ float ShareOf(const double* levels, int parts) {
  const double level = Lane() < parts ? levels[Lane()] : -INFINITY;
  const double top = ReduceLanes<kWarp>(level, [](double a, double b) { return fmax(a, b); });
  const float weight = level > -INFINITY ? Exp2(static_cast<float>(level - top)) : 0;
  const float total = ReduceLanes<kWarp>(weight, Sum{});
  return total > 0 ? weight / total : 0;
}

// Blocks go along x as the split tasks' did, and the parts of a task share out its rows.
__global__ void MergeKernel(const __grid_constant__ Params p) {
  const AttentionPlan& plan = p.plan;
  const AttentionTask task =
      plan.Task(plan.first_split_index + blockIdx.x / plan.cluster, blockIdx.x % plan.cluster);
  const int channel = Lane() * Octet::kSize;
  const int channels =
      min(plan.tile.channels, static_cast<int>(p.step.out.dim) - task.first_channel);
  AwaitEarlierKernels();

  for (int row = (blockIdx.y * kWarps + WarpIndex()) * task.parts + task.part; row < task.rows;
       row += gridDim.y * kWarps * task.parts) {
    const int64_t first = task.first_partial + row * task.parts;
    const float* from = p.partials.rows + first * plan.tile.channels + min(channel, channels - 8);
    const float share = p.step.hstu.enabled ? 1 : ShareOf(p.partials.levels + first, task.parts);
    Octet sum = {};
#pragma unroll 4
    for (int part = 0; part < task.parts; ++part) {
      sum = sum + LoadOctet(from + part * plan.tile.channels) * __shfl_sync(kAllLanes, share, part);
    }
    if (channel >= channels) continue;
    WithType(p.step.out.dtype, [&]<class T>(T) {
      FitTo<T>(sum.values, p.f16_overflow);
      StoreOctet(ResultRow<T>(p, task, row) + channel, sum);
    });
  }
}

}  // namespace

absl::Status LaunchMerge(const AttentionArgs& args, const Queue& queue) {
  const AttentionPlan& plan = args.plan;
  const int64_t blocks = int64_t{plan.indices - plan.first_split_index} * plan.cluster;
  // Of a part's rows, each warp takes one if the task has four parts.
  const int64_t layers = CeilDiv(plan.partials / blocks, 4 * kWarps);
  return Launch(MergeKernel, {dim3(blocks, layers), kWarps * kWarp}, queue,
                {args, queue.f16_overflow});
}

}  // namespace ternd::cuda
