#include "kernels/cuda/row.cuh"
#include "kernels/cuda/weights.h"

namespace ternd::cuda {
namespace {

struct Params {
  const TernaryBlock* blocks;
  WeightView weight;

  __device__ const TernaryBlock& Block(int row, int group) const {
    return blocks[int64_t{row} * weight.groups() + group];
  }
};

__device__ float Scale(const TernaryBlock& block) { return __ushort_as_half(block.scale_f16); }

// One block for each row.
__device__ RowPart DecodeRow(const Params& p) {
  RowPart row{p.weight.columns};
  row.ForEach([&](Octet& x, int column) {
    const TernaryBlock& block = p.Block(blockIdx.x, column / kGroupColumns);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      x[i] = Scale(block) * block.Sign(column % kGroupColumns + i);
    }
  });
  return row;
}

__global__ __launch_bounds__(RowPart::kMaxThreads) void RotateRowsKernel(Params p) {
  AwaitEarlierKernels();
  RowPart row = DecodeRow(p);
  const float step = EncodeInt8(row, p.weight.values, blockIdx.x);
  if (threadIdx.x == 0) p.weight.steps[blockIdx.x] = step / RotationBlock(row.columns);
}

__global__ __launch_bounds__(RowPart::kMaxThreads) void RowStepsKernel(Params p) {
  __shared__ float scratch[kWarp];
  AwaitEarlierKernels();
  const RowPart row = DecodeRow(p);
  const float norm_bound = row.Reduce(LargestMagnitude{}, scratch) * sqrtf(row.columns);
  if (threadIdx.x == 0) {
    p.weight.steps[blockIdx.x] = PowerOfTwoStep(norm_bound, WeightView::kPackedRowNorm);
  }
}

// One block of 128 threads for each slab and group.
__global__ void PackKernel(Params p) {
  AwaitEarlierKernels();
  const int slab = blockIdx.x, group = blockIdx.y, thread = threadIdx.x;
  PackedGroup& packed = p.weight.Slab(slab)[group];
  for (int lower = 0; lower < 2; ++lower) {
    const int row = slab * kSlabRows + thread / kWarp * 16 + Lane() / 4 + 8 * lower;
    uint32_t words[2] = {};
    float scale = 0;
    if (row < p.weight.rows) {
      const TernaryBlock& block = p.Block(row, group);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int sign = block.Sign(i / 2 * 8 + thread % 4 * 2 + i % 2);
        words[i / 16] |= (sign & 3U) << (i % 16 / 2 * 2 + i % 2 * 16);
      }
      // The row's step bounds every scale but that of a group of zeros, which need only be finite.
      scale = fminf(fmaxf(Scale(block) / p.weight.steps[row], -WeightView::kPackedRowNorm),
                    WeightView::kPackedRowNorm);
    }
    packed.codes[thread][0][lower] = words[0];
    packed.codes[thread][1][lower] = words[1];
    if (thread % 4 == 0) packed.scales[thread / 4][lower] = __half_as_ushort(F16(scale / 2));
  }
}

struct DenseParams {
  Matrix values;
  WeightView weight;
};

template <class From>
__global__ __launch_bounds__(RowPart::kMaxThreads) void ScaleRowsKernel(DenseParams p) {
  AwaitEarlierKernels();
  RowPart row = RowPart::Load<From>(p.values, blockIdx.x);
  const float step =
      EncodeScaled<F16>(row, WeightView::kPackedRowNorm, p.weight.values, blockIdx.x);
  if (threadIdx.x == 0) p.weight.steps[blockIdx.x] = step;
}

// For the rows that pad the last slab.
absl::Status ClearSteps(const WeightView& weight, const Queue& queue) {
  return ToStatus(cudaMemsetAsync(weight.steps, 0, weight.step_bytes(), queue.stream));
}

}  // namespace

absl::Status LaunchEncodeWeight(const TernaryBlock* blocks, const WeightView& weight,
                                const Queue& queue) {
  const Params params{blocks, weight};
  const Grid rows = RowPart::GridFor(weight.rows, weight.columns);
  ABSL_RETURN_IF_ERROR(ClearSteps(weight, queue));
  if (weight.encoding == WeightEncoding::kInt8) {
    return Launch(RotateRowsKernel, rows, queue, params);
  }
  ABSL_RETURN_IF_ERROR(Launch(RowStepsKernel, rows, queue, params));
  return Launch(PackKernel, {dim3(weight.slabs(), weight.groups()), 128}, queue, params);
}

absl::Status LaunchEncodeWeight(const Matrix& values, const WeightView& weight,
                                const Queue& queue) {
  ABSL_RETURN_IF_ERROR(ClearSteps(weight, queue));
  const auto kernel =
      WithType(values.dtype, []<class From>(From) { return &ScaleRowsKernel<From>; });
  return Launch(kernel, RowPart::GridFor(weight.rows, weight.columns), queue, {values, weight});
}

}  // namespace ternd::cuda
