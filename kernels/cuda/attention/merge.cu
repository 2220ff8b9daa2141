#include "kernels/cuda/attention/result.cuh"

namespace ternd::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kPartsInFlight = 8;
static_assert(kMaxParts <= kWarp);

struct Params : AttentionArgs {
  int* f16_overflow;
};

// Each part's share of the whole softmax, in the lane of its number.
__device__ float ShareOf(double level) {
  const double top = ReduceLanes<kWarp>(level, [](double a, double b) { return fmax(a, b); });
  const float weight = level > -INFINITY ? Exp2(static_cast<float>(level - top)) : 0;
  const float total = ReduceLanes<kWarp>(weight, Sum{});
  return total > 0 ? weight / total : 0;
}

// Blocks go along x as the split tasks' did, and the parts of a task share out its rows.
__global__ void MergeKernel(const __grid_constant__ Params p) {
  const AttentionPlan& plan = p.plan;
  if (plan.many_runs != nullptr) AwaitEarlierKernels();
  const AttentionTask task =
      plan.Task(plan.first_split_index + blockIdx.x / plan.cluster, blockIdx.x % plan.cluster);
  const int channel = Lane() * Octet::kSize;
  const int channels =
      min(plan.tile.channels, static_cast<int>(p.step.out.dim) - task.first_channel);
  AwaitEarlierKernels();

  const int warps = blockDim.x / kWarp;
  for (int row = (blockIdx.y * warps + WarpIndex()) * task.parts + task.part; row < task.rows;
       row += gridDim.y * warps * task.parts) {
    const int64_t first = task.first_partial + row * task.parts;
    const float* from = p.partials.rows + first * plan.tile.channels + min(channel, channels - 8);
    const double level = Lane() < task.parts ? p.partials.levels[first + Lane()] : -INFINITY;
    float share = Lane() < task.parts ? 1 : 0;
    Octet sum = {};
    for (int part = 0; part < task.parts; part += kPartsInFlight) {
      Octet parts[kPartsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kPartsInFlight; ++i) {
        if (part + i < task.parts) parts[i] = LoadOctet(from + (part + i) * plan.tile.channels);
      }
      if (part == 0 && !p.step.hstu.enabled) share = ShareOf(level);
#pragma unroll
      for (int i = 0; i < kPartsInFlight; ++i) {
        sum = sum + parts[i] * __shfl_sync(kAllLanes, share, part + i);
      }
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
  const int64_t warps = CeilDiv(plan.partials / blocks, 4);
  const int threads = static_cast<int>(std::min<int64_t>(warps, kWarps)) * kWarp;
  return Launch(MergeKernel, {dim3(blocks, CeilDiv(warps, kWarps)), threads}, queue,
                {args, queue.f16_overflow});
}

}  // namespace ternd::cuda
