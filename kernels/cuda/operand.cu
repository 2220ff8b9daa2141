#include "kernels/cuda/operand.h"
#include "kernels/cuda/row.cuh"

namespace ternd::cuda {
namespace {

// One block for each token, from the last to the first. The GEMMs on either side go the other way,
// so each kernel starts on what is still in L2.
__device__ int64_t Token() { return gridDim.x - 1 - blockIdx.x; }

// A block loads, then reduces, then stores, and so would leave memory idle much of the time. So it
// also asks for the row that lies this far ahead.
constexpr int kPrefetchBytes = 8 << 20;

struct Rows {
  explicit Rows(const Matrix& x)
      : matrix(x), bytes(x.columns * SizeOf(x.dtype)), ahead(kPrefetchBytes / bytes) {}

  template <class T>
  __device__ RowPart Load() const {
    if (threadIdx.x == 0 && Token() >= ahead) PrefetchToL2(matrix.At(Token() - ahead), bytes);
    return RowPart::Load<T>(matrix, Token());
  }

  Matrix matrix;
  int bytes, ahead;
};

template <class To>
__device__ void Encode(RowPart& row, const OperandTarget& target) {
  float step;
  if constexpr (std::is_same_v<To, int8_t>) {
    step = EncodeInt8(row, target.values.data, Token());
  } else {
    step = EncodeScaled<To>(row, kScaledOperandNorm, target.values.data, Token());
  }
  if (threadIdx.x == 0) target.scales[Token()] = step;
}

// Calls `use` with a value of the type of the target's elements.
template <class Use>
auto WithEncoding(const OperandTarget& target, Use use) {
  if (target.precision == Precision::kFast) return use(int8_t{});
  return target.values.dtype == DType::kF16 ? use(F16{}) : use(BF16{});
}

struct EncodeParams {
  Rows x;
  OperandTarget target;
};

template <class From, class To>
__global__ __launch_bounds__(RowPart::kMaxThreads) void EncodeKernel(EncodeParams p) {
  AwaitEarlierKernels();
  RowPart row = p.x.Load<From>();
  Encode<To>(row, p.target);
}

struct NormParams {
  Rows stream;
  NormModulateStep step;
  OperandTarget target;
};

template <class To>
__global__ __launch_bounds__(RowPart::kMaxThreads) void NormModulateKernel(NormParams p) {
  __shared__ float scratch[2][kWarp];
  AwaitEarlierKernels();
  RowPart row = p.stream.Load<float>();

  const float mean = row.Reduce(Sum{}, scratch[0]) / row.columns;
  float squares = 0;
  row.ForEach([&](Octet& x, int) {
#pragma unroll
    for (float& value : x.values) {
      value -= mean;
      squares += value * value;
    }
  });
  const float variance = ReduceBlock(squares, Sum{}, scratch[1]) / row.columns;
  const float inverse_deviation = rsqrtf(variance + p.step.eps);

  row.ForEach([&](Octet& x, int column) {
    const Octet scale = LoadOctet(p.step.scale + column);
    const Octet shift = LoadOctet(p.step.shift + column);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      x[i] = x[i] * inverse_deviation * (1 + scale[i]) + shift[i];
    }
  });
  Encode<To>(row, p.target);
}

}  // namespace

absl::Status LaunchEncode(const Matrix& x, const OperandTarget& target, const Queue& queue) {
  const auto kernel = WithType(x.dtype, [&]<class From>(From) {
    return WithEncoding(target, []<class To>(To) { return &EncodeKernel<From, To>; });
  });
  return Launch(kernel, RowPart::GridFor(x.rows, x.columns), queue, {Rows(x), target});
}

absl::Status LaunchNormModulate(const NormModulateStep& step, const OperandTarget& target,
                                const Queue& queue) {
  const auto kernel = WithEncoding(target, []<class To>(To) { return &NormModulateKernel<To>; });
  return Launch(kernel, RowPart::GridFor(step.stream.rows, step.stream.columns), queue,
                {Rows(step.stream), step, target});
}

}  // namespace ternd::cuda
