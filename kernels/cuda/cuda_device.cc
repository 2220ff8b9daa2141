#include "kernels/cuda/cuda_device.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda/attention/attend.h"
#include "kernels/cuda/conv/convolve.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/cuda_weight.h"
#include "kernels/cuda/operand.h"
#include "kernels/cuda/runtime.h"

namespace ternd {
namespace cuda {
namespace {

// With fewer tokens, reading four times the weight bytes costs more than 8-bit products save
// (H100).
constexpr int64_t kFewestTokensForInt8 = 128;
// With fewer queries, quantising keys and values costs as much as it saves (H200). With fewer keys
// it saves little, and their errors average out less.
constexpr int64_t kFewestFastQueries = 1024;
constexpr int64_t kFewestFastKeys = 2048;
// Enough for the results of several calls at 2048 x 2048.
constexpr int64_t kIdleResultBytes = int64_t{1} << 30;

WeightView Unplaced(const HostWeight& weight, Precision precision) {
  using enum WeightEncoding;
  const WeightEncoding of_ternary = precision == Precision::kFast ? kInt8 : kTernary;
  return {.rows = static_cast<int>(weight.type().rows()),
          .columns = static_cast<int>(weight.type().columns()),
          .encoding = weight.type().is_ternary() ? of_ternary : kF16};
}

// Fills `view` through a copy of `bytes` on the device, which are blocks or else of `dtype`.
absl::Status Encode(absl::Span<const uint8_t> bytes, std::optional<DType> dtype,
                    const WeightView& view, const Queue& queue) {
  ABSL_ASSIGN_OR_RETURN(const Buffer copy, AllocateOnDevice(std::ssize(bytes)));
  ABSL_RETURN_IF_ERROR(ToStatus(cudaMemcpyAsync(copy.get(), bytes.data(), bytes.size(),
                                                cudaMemcpyHostToDevice, queue.stream)));
  ABSL_RETURN_IF_ERROR(
      dtype ? LaunchEncodeWeight({copy.get(), *dtype, view.rows, view.columns, view.columns}, view,
                                 queue)
            : LaunchEncodeWeight(reinterpret_cast<const TernaryBlock*>(copy.get()), view, queue));
  return ToStatus(cudaStreamSynchronize(queue.stream));
}

absl::Status Encode(const HostWeight& weight, const WeightView& view, const Queue& queue) {
  const std::optional<DType> dtype = TraitsOf(weight.type().format()).dtype;
  if (dtype || weight.type().is_ternary()) return Encode(weight.bytes(), dtype, view, queue);
  // Blocks that are not ternary are rare, and only the host decodes them.
  std::vector<float> values(int64_t{view.rows} * view.columns);
  for (int64_t row = 0; row < view.rows; ++row) weight.DecodeRow(row, &values[row * view.columns]);
  return Encode({reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(float)},
                DType::kF32, view, queue);
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const cudaDeviceProp& properties)
      : index_(index),
        multiprocessors_(properties.multiProcessorCount),
        info_{.id = absl::StrCat("cuda:", index),
              .name = properties.name,
              .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
              .max_head_dim = kMaxHeadDim,
              .max_weight_columns = kMaxOperandColumns} {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<int64_t> FreeMemory() const override {
    size_t free = 0;
    size_t total = 0;
    ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(index_)));
    ABSL_RETURN_IF_ERROR(ToStatus(cudaMemGetInfo(&free, &total)));
    return static_cast<int64_t>(free);
  }

  absl::StatusOr<std::unique_ptr<Backend>> NewBackend() override {
    return NewCudaBackend(index_, multiprocessors_, results_);
  }

  Precision WeightPrecision(Precision wanted, int64_t tokens) const override {
    return tokens < kFewestTokensForInt8 ? Precision::kAccurate : wanted;
  }

  Precision AttentionPrecision(Precision wanted, const AttentionSize& size) const override {
    const bool pays = HasFastAttention(size) && size.queries >= kFewestFastQueries &&
                      size.keys >= kFewestFastKeys;
    return pays ? wanted : Precision::kAccurate;
  }

  int64_t FilterBytes(const Convolution& convolution) const override {
    return cuda::FilterBytes(convolution);
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(index_)));
    return AllocateOnDevice(bytes);
  }

  int64_t WeightBytes(const HostWeight& weight, Precision precision) const override {
    const WeightView view = Unplaced(weight, precision);
    return view.value_bytes() + view.step_bytes();
  }

  absl::StatusOr<std::unique_ptr<ResidentWeight>> LoadWeight(
      std::shared_ptr<const HostWeight> weight, Precision precision) override {
    ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(index_)));
    ABSL_ASSIGN_OR_RETURN(Buffer memory, AllocateOnDevice(WeightBytes(*weight, precision)));
    WeightView view = Unplaced(*weight, precision);
    view.values = memory.get();
    view.steps = reinterpret_cast<float*>(memory.get() + view.value_bytes());
    ABSL_RETURN_IF_ERROR(Encode(*weight, view, {cudaStreamPerThread, multiprocessors_}));
    return std::make_unique<CudaWeight>(std::move(memory), view);
  }

 private:
  const int index_;
  const int multiprocessors_;
  const DeviceInfo info_;
  const std::shared_ptr<BufferPool> results_ = BufferPool::Create(AllocatePinned, kIdleResultBytes);
};

absl::Status Unusable(cudaError_t error) {
  return absl::FailedPreconditionError(
      absl::StrCat("CUDA could not start: ", cudaGetErrorString(error)));
}

absl::StatusOr<int> CountDevices() {
  // The runtime gives one error for a missing driver and for an old one; the version tells which.
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return absl::NotFoundError("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice || error == cudaErrorStubLibrary) {
    return absl::NotFoundError("no NVIDIA GPU is visible");
  }
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver supports CUDA %d.%d, but CUDA 13 (driver 580 or later) is needed",
        driver / 1000, driver % 1000 / 10));
  }
  if (error != cudaSuccess) return Unusable(error);
  return count;
}

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index) {
  ABSL_ASSIGN_OR_RETURN(const int count, cuda::CountDevices());
  if (index < 0 || index >= count) {
    return absl::FailedPreconditionError(
        absl::StrFormat("there is no GPU %d; the last visible one is %d", index, count - 1));
  }
  cudaDeviceProp properties;
  if (const cudaError_t error = cudaGetDeviceProperties(&properties, index)) {
    return cuda::Unusable(error);
  }
  if (properties.major != 9) {
    return absl::NotFoundError(absl::StrFormat(
        "GPU %d (%s) has compute capability %d.%d, and the kernels need 9.0 (H100, H200)", index,
        properties.name, properties.major, properties.minor));
  }
  if (const cudaError_t error = cudaSetDevice(index)) return cuda::Unusable(error);
  return std::make_unique<cuda::CudaDevice>(index, properties);
}

}  // namespace ternd
