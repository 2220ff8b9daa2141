#include "kernels/cuda/attention/silu.cuh"
#include "kernels/cuda/attention/stepped.cuh"
#include "kernels/cuda/sm90/attention_16bit.cuh"

namespace ternd::cuda::sm90 {
namespace {

template <int kKeys>
using ForBf16 = Silu;
// These weights have no bound, so even those of F16 inputs may not fit F16.
template <int kKeys>
using ForF16 = Stepped<Silu, kKeys>;

}  // namespace

AttentionKernel HstuKernel(const AttentionArgs& args) {
  if (args.step.q.dtype == DType::kBF16) return KernelForDim<BF16, ForBf16>(args.step);
  return KernelForDim<F16, ForF16>(args.step);
}

}  // namespace ternd::cuda::sm90
