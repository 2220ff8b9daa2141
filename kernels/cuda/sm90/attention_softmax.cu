#include "kernels/cuda/attention/stepped.cuh"
#include "kernels/cuda/sm90/attention_16bit.cuh"

namespace ternd::cuda::sm90 {
namespace {

// BF16 has range to spare, so its weights seldom need a new unit.
template <int kKeys>
using ForBf16 = Softmax<0, 20>;
// Many tiny weights can add up, so they get all of F16's range.
template <int kKeys>
using ForF16 = Softmax<15, 12>;
template <int kKeys>
using ForF32 = Stepped<Softmax<14, 11>, kKeys>;

// Longer tiles take less power for each score, but no mask and more time at a task's ends (H200).
template <class Half, template <int> class Weights>
AttentionKernel KernelForLength(const AttendStep& step) {
  constexpr int64_t kFewestKeys = 3072;
  const int64_t dim = std::max(step.q.dim, step.v.dim);
  const bool is_long =
      SeesEveryKey(step) && step.k.tokens >= kFewestKeys && step.q.tokens >= kTaskRows;
  if (is_long && dim > 64 && dim <= 128) return Kernel16<Half, Weights, 128, 192>();
  return KernelForDim<Half, Weights>(step);
}

}  // namespace

AttentionKernel SoftmaxKernel(const AttentionArgs& args) {
  if (args.step.q.dtype == DType::kBF16) return KernelForLength<BF16, ForBf16>(args.step);
  if (args.steps.q == nullptr) return KernelForLength<F16, ForF16>(args.step);
  return KernelForDim<F16, ForF32>(args.step);
}

}  // namespace ternd::cuda::sm90
