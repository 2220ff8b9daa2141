#include "kernels/cuda/cuda_backend.h"

#include <cstring>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/attend.h"
#include "kernels/cuda/conv/convolve.h"
#include "kernels/cuda/convert.h"
#include "kernels/cuda/cuda_weight.h"
#include "kernels/cuda/diffusion_steps.h"
#include "kernels/cuda/few_tokens.h"
#include "kernels/cuda/operand.h"
#include "kernels/cuda/qk_norm_rope.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/sm90/gemm.h"

namespace ternd::cuda {
namespace {

// An upload crosses the bus in pieces of this size while the rest is still being gathered.
constexpr int64_t kUploadPiece = int64_t{2} << 20;

// The system cannot page pinned memory out, so what a rare huge call took is given back.
constexpr int64_t kMostStaging = int64_t{1} << 30;

// F16 has three more bits than BF16, but its products draw more power, which at the widths of real
// models costs 4% of a projection's speed (H200).
constexpr int64_t kNarrowestBf16Stream = 2048;

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, const Queue& queue, Buffer flag, Buffer counter,
              std::shared_ptr<BufferPool> results)
      : device_(device),
        queue_(queue),
        flag_(std::move(flag)),
        counter_(std::move(counter)),
        results_(std::move(results)) {}

  ~CudaBackend() override {
    cudaStreamSynchronize(queue().stream);
    cudaStreamDestroy(queue_.stream);
    if (pace_ != nullptr) cudaEventDestroy(pace_);
  }

  Workspace& workspace() override {
    Select();
    return workspace_;
  }

  DType activation_dtype() const override { return DType::kBF16; }

  absl::Status Upload(const absl::Cord& bytes, Tensor& tensor) override {
    const int64_t size = tensor.bytes();
    ABSL_ASSIGN_OR_RETURN(tensor.data, workspace().Allocate(size));
    ABSL_ASSIGN_OR_RETURN(std::byte* const pinned, staging_.Allocate(size));
    int64_t gathered = 0;
    int64_t sent = 0;
    for (std::string_view chunk : bytes.Chunks()) {
      while (!chunk.empty()) {
        const size_t count = chunk.copy(reinterpret_cast<char*>(pinned + gathered), kUploadPiece);
        chunk.remove_prefix(count);
        gathered += static_cast<int64_t>(count);
        if (gathered - sent < kUploadPiece && gathered < size) continue;
        ABSL_RETURN_IF_ERROR(Copy(tensor.data + sent, pinned + sent, gathered - sent));
        sent = gathered;
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Cord> Download(const Tensor& tensor) override {
    Select();
    absl::StatusOr<BufferPool::Loan> result = results_->Borrow(tensor.bytes());
    absl::Status status =
        result.ok() ? Copy(result->get(), tensor.data, tensor.bytes()) : result.status();
    status.Update(Wait());
    ABSL_RETURN_IF_ERROR(status);
    return AsCord(*std::move(result), tensor.bytes());
  }

  absl::Status Wait() override {
    ABSL_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(queue().stream)));
    staging_.Reset();
    if (staging_.capacity() > kMostStaging) staging_.Release();
    return std::exchange(*queue_.f16_overflow, 0) != 0 ? F16Overflow() : absl::OkStatus();
  }

  absl::Status Pace() override {
    Select();
    ABSL_RETURN_IF_ERROR(ToStatus(pace_ == nullptr
                                      ? cudaEventCreateWithFlags(&pace_, cudaEventDisableTiming)
                                      : cudaEventSynchronize(pace_)));
    return ToStatus(cudaEventRecord(pace_, queue_.stream));
  }

  absl::Status Convert(const Matrix& from, const Matrix& to) override {
    return LaunchConvert({from.SplitHeads(1), to.SplitHeads(1)}, queue());
  }

  absl::Status PackFilter(const Convolution& convolution, const Matrix& weight,
                          std::byte* filter) override {
    return cuda::PackFilter(convolution, weight, filter, queue());
  }

  absl::Status Convolve(const ConvStep& step) override {
    return cuda::Convolve(step, workspace_, queue());
  }

  absl::StatusOr<Operand> Prepare(const Matrix& x, Precision precision) override {
    if (precision == Precision::kAccurate && x.dtype == DType::kBF16) {
      return Operand{x.rows, x.columns, precision, x};
    }
    return Scale(x, precision);
  }

  absl::StatusOr<Operand> NormModulate(const NormModulateStep& step, Precision precision) override {
    const DType dtype = step.stream.columns < kNarrowestBf16Stream ? DType::kF16 : DType::kBF16;
    return Encode(step.stream, dtype, precision, [&](const OperandTarget& target) {
      return LaunchNormModulate(step, target, queue());
    });
  }

  absl::Status Project(const Operand& x, const ResidentWeight& weight,
                       const Epilogue& epilogue) override {
    const WeightView& view = static_cast<const CudaWeight&>(weight).view();
    const auto* store = std::get_if<StoreEpilogue>(&epilogue);
    if (store != nullptr && x.tokens <= kFewTokens && view.encoding == WeightEncoding::kTernary) {
      return LaunchFewTokens(x, view, store->out, queue());
    }
    const Workspace::Scope scope(workspace());
    ABSL_ASSIGN_OR_RETURN(const Operand operand,
                          view.encoding == WeightEncoding::kF16 ? AsScaledF16(x) : x);
    ABSL_RETURN_IF_ERROR(sm90::LaunchGemm(operand, view, epilogue, queue()));
    const auto* block = std::get_if<QkvMlpEpilogue>(&epilogue);
    if (block == nullptr || block->qkv.columns == 0 || block->qk.head_dim == sm90::kFusedHeadDim) {
      return absl::OkStatus();
    }
    return LaunchQkNormRope(block->qk, block->qkv, queue());
  }

  absl::Status Silu(const Matrix& x) override { return LaunchSilu(x, queue()); }

  absl::Status FillNoise(uint64_t seed, const Matrix& out) override {
    return LaunchNoise(seed, out, queue());
  }

  absl::Status Attend(const AttendStep& step) override {
    return cuda::Attend(step, workspace(), staging_, queue());
  }

 private:
  // The current device belongs to the thread, and any thread may use a backend. A failure here
  // shows in the CUDA call that follows.
  void Select() const { cudaSetDevice(device_); }

  const Queue& queue() const {
    Select();
    return queue_;
  }

  absl::Status Copy(std::byte* to, const std::byte* from, int64_t bytes) const {
    return ToStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_.stream));
  }

  // Makes an operand of x's shape, which `launch` fills.
  template <class Launch>
  absl::StatusOr<Operand> Encode(const Matrix& x, DType dtype, Precision precision, Launch launch) {
    const int64_t element_bytes = precision == Precision::kFast ? 1 : 2;
    OperandTarget target{{nullptr, dtype, x.rows, x.columns, x.columns}, nullptr, precision};
    ABSL_ASSIGN_OR_RETURN(target.values.data,
                          workspace().Allocate(x.rows * x.columns * element_bytes));
    ABSL_ASSIGN_OR_RETURN(target.scales, workspace_.NewArray<float>(x.rows));
    ABSL_RETURN_IF_ERROR(launch(target));
    return Operand{x.rows, x.columns, precision, target.values, target.scales};
  }

  absl::StatusOr<Operand> Scale(const Matrix& x, Precision precision) {
    return Encode(x, DType::kF16, precision,
                  [&](const OperandTarget& target) { return LaunchEncode(x, target, queue()); });
  }

  // Few of a model's weights are dense, so this pass costs less than a GEMM for each type would.
  absl::StatusOr<Operand> AsScaledF16(const Operand& x) {
    if (x.scales == nullptr) return Scale(x.values, x.precision);
    if (x.values.dtype == DType::kF16) return x;
    Operand narrow = x;
    ABSL_ASSIGN_OR_RETURN(narrow.values, workspace_.NewMatrix(DType::kF16, x.tokens, x.columns));
    ABSL_RETURN_IF_ERROR(Convert(x.values, narrow.values));
    return narrow;
  }

  const int device_;
  const Queue queue_;
  const Buffer flag_, counter_;  // What `queue_` points to.
  const std::shared_ptr<BufferPool> results_;
  cudaEvent_t pace_ = nullptr;  // Where the latest Pace() was.
  Workspace workspace_{AllocateOnDevice};
  Workspace staging_{AllocatePinned};  // Uploads since the last Wait().
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> NewCudaBackend(int device, int multiprocessors,
                                                        std::shared_ptr<BufferPool> results) {
  ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(device)));
  // Kernels write pinned memory directly, so reading the flag costs no copy.
  ABSL_ASSIGN_OR_RETURN(Buffer flag, AllocatePinned(sizeof(int)));
  ABSL_ASSIGN_OR_RETURN(Buffer counter, AllocateOnDevice(sizeof(unsigned)));
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaMemsetAsync(counter.get(), 0, sizeof(unsigned), cudaStreamPerThread)));
  ABSL_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(cudaStreamPerThread)));
  Queue queue{.multiprocessors = multiprocessors,
              .f16_overflow = new (flag.get()) int(0),
              .task_counter = reinterpret_cast<unsigned*>(counter.get())};
  ABSL_RETURN_IF_ERROR(ToStatus(cudaStreamCreateWithFlags(&queue.stream, cudaStreamNonBlocking)));
  return std::make_unique<CudaBackend>(device, queue, std::move(flag), std::move(counter),
                                       std::move(results));
}

}  // namespace ternd::cuda
