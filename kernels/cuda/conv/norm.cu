#include "kernels/cuda/conv/norm.h"
#include "kernels/cuda/numbers.cuh"

namespace ternd::cuda::conv {
namespace {

constexpr int kThreads = 256;

struct AffinesParams {
  ChannelNorm norm;
  Image image;
  Affine* affines;
};

__global__ void AffinesKernel(AffinesParams p) {
  AwaitEarlierKernels();
  const int channel = blockIdx.x * kThreads + threadIdx.x;
  if (channel < p.image.channels) p.affines[channel] = p.norm.At(channel, p.image);
}

struct MomentsParams {
  PartialTotals totals;
  Image image;
  GroupMoments moments;
};

// One block for each group.
__global__ __launch_bounds__(kThreads) void MomentsKernel(MomentsParams p) {
  __shared__ double2 of_warps[kThreads / kWarp];
  AwaitEarlierKernels();
  const int size = static_cast<int>(p.image.channels) / gridDim.x;
  double total = 0, squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.totals.rows * size; i += kThreads) {
    const float2 part = p.totals.data[i / size * p.totals.channels + blockIdx.x * size + i % size];
    total += part.x;
    squares += part.y;
  }
  auto add = [](double a, double b) { return a + b; };
  const double2 of_warp{ReduceLanes<kWarp>(total, add), ReduceLanes<kWarp>(squares, add)};
  if (Lane() == 0) of_warps[threadIdx.x / kWarp] = of_warp;
  __syncthreads();
  if (threadIdx.x > 0) return;
  total = squares = 0;
  for (const double2 part : of_warps) {
    total += part.x;
    squares += part.y;
  }
  p.moments.data[blockIdx.x] = Moments::Of(total, squares, p.image.pixels() * size, p.image.step);
}

}  // namespace

absl::StatusOr<Activation> ActivationOf(const ConvStep& step, Workspace& workspace,
                                        const Queue& queue) {
  if (step.norm.weight == nullptr) return Activation{};
  ABSL_ASSIGN_OR_RETURN(Affine* const affines, workspace.NewArray<Affine>(step.in.channels));
  ABSL_RETURN_IF_ERROR(Launch(AffinesKernel, {dim3(CeilDiv(step.in.channels, kThreads)), kThreads},
                              queue, {step.norm, step.in, affines}));
  return Activation{affines, step.norm.silu};
}

absl::Status LaunchMoments(const ConvStep& step, const PartialTotals& totals, const Queue& queue) {
  return Launch(MomentsKernel, {dim3(step.out_moments.groups), kThreads}, queue,
                {totals, step.out, step.out_moments});
}

}  // namespace ternd::cuda::conv
