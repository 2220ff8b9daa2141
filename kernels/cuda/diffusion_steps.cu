#include "kernels/cuda/diffusion_steps.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/ops/noise.h"

namespace ternd::cuda {
namespace {

constexpr int kThreads = 256;

struct Silu {
  __device__ void operator()(float& x, int64_t /*row*/, int64_t /*column*/) const {
    x /= 1 + expf(-x);
  }

  Matrix matrix;
};

struct Noise {
  __device__ void operator()(float& x, int64_t row, int64_t column) const {
    x = NoiseAt(seed, row, column, matrix.rows, matrix.columns);
  }

  Matrix matrix;
  uint64_t seed;
};

// One thread for each element. The matrices are small, and each is written once in a call.
template <class Update>
__global__ void UpdateKernel(Update update) {
  AwaitEarlierKernels();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / update.matrix.columns, column = index % update.matrix.columns;
  if (row >= update.matrix.rows) return;
  update(*reinterpret_cast<float*>(update.matrix.At(row, column)), row, column);
}

template <class Update>
absl::Status LaunchUpdate(const Update& update, const Queue& queue) {
  const dim3 blocks(CeilDiv(update.matrix.rows * update.matrix.columns, kThreads));
  return Launch(UpdateKernel<Update>, {blocks, kThreads}, queue, update);
}

}  // namespace

absl::Status LaunchSilu(const Matrix& x, const Queue& queue) {
  return LaunchUpdate(Silu{x}, queue);
}

absl::Status LaunchNoise(uint64_t seed, const Matrix& out, const Queue& queue) {
  return LaunchUpdate(Noise{out, seed}, queue);
}

}  // namespace ternd::cuda
