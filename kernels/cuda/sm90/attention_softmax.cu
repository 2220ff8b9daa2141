#include "kernels/cuda/attention/stepped.cuh"
#include "kernels/cuda/sm90/attention_16bit.cuh"

namespace ternd::cuda::sm90 {
namespace {

template <int kKeys>
using ForBf16 = Softmax<0, 20>;
// Many tiny weights can add up, so they get all of F16's range.
template <int kKeys>
using ForF16 = Softmax<15, 12>;
template <int kKeys>
using ForF32 = Stepped<Softmax<0, 0>, kKeys>;

}  // namespace

AttentionKernel SoftmaxKernel(const AttentionArgs& args) {
  if (args.step.q.dtype == DType::kBF16) return KernelForDim<BF16, ForBf16>(args.step);
  if (args.steps.q == nullptr) return KernelForDim<F16, ForF16>(args.step);
  return KernelForDim<F16, ForF32>(args.step);
}

}  // namespace ternd::cuda::sm90
