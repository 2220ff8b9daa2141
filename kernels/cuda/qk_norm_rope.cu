#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/qk_norm_rope.cuh"
#include "kernels/cuda/qk_norm_rope.h"

namespace ternd::cuda {
namespace {

constexpr int kWarps = 8;

struct Params {
  QkNormRope qk;
  Matrix qkv;
};

// One block for each token, and one warp for each head of q or k.
__global__ void QkNormRopeKernel(Params p) {
  AwaitEarlierKernels();
  const int64_t token = blockIdx.x;
  const int pairs = p.qk.head_dim / 2;
  const int heads = p.qkv.columns / 3 / p.qk.head_dim;
  const float* cos = p.qk.cos + token * pairs;
  const float* sin = p.qk.sin + token * pairs;
  for (int head = WarpIndex(); head < 2 * heads; head += kWarps) {
    auto* x = reinterpret_cast<uint32_t*>(p.qkv.At(token, head * p.qk.head_dim));
    const auto* norm = reinterpret_cast<const float2*>(head < heads ? p.qk.norm_q : p.qk.norm_k);
    float squares = 0;
    for (int i = Lane(); i < pairs; i += kWarp) {
      const float2 pair = Unpack<BF16>(x[i]);
      squares += pair.x * pair.x + pair.y * pair.y;
    }
    const float inverse_rms =
        InverseRms(ReduceLanes<kWarp>(squares, Sum{}), p.qk.head_dim, p.qk.eps);
    for (int i = Lane(); i < pairs; i += kWarp) {
      float2 pair = Unpack<BF16>(x[i]);
      pair = {pair.x * inverse_rms * norm[i].x, pair.y * inverse_rms * norm[i].y};
      Turn(pair.x, pair.y, cos[i], sin[i]);
      x[i] = Pack<BF16>(pair.x, pair.y);
    }
  }
}

}  // namespace

absl::Status LaunchQkNormRope(const QkNormRope& qk, const Matrix& qkv, const Queue& queue) {
  return Launch(QkNormRopeKernel, {dim3(qkv.rows), kWarps * kWarp}, queue, {qk, qkv});
}

}  // namespace ternd::cuda
