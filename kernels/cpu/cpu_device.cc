#include "kernels/cpu/cpu_device.h"

#include "kernels/core/buffer_pool.h"
#include "kernels/cpu/convolve.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/cpu_weight.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/ops/attention.h"

namespace ternd {
namespace cpu {
namespace {

// Four F32 results of a stack at 1024x1024.
constexpr int64_t kIdleResultBytes = int64_t{256} << 20;

// With fewer tokens, reading four times the bytes costs more than 8-bit products save.
constexpr int64_t kFewestTokensForFast = 17;

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : pool_(threads) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<int64_t> FreeMemory() const override { return AvailableMemory(); }

  absl::StatusOr<std::unique_ptr<Backend>> NewBackend() override {
    return NewCpuBackend(pool_, results_);
  }

  Precision WeightPrecision(Precision wanted, int64_t tokens) const override {
    const bool pays = NativeDotProducts().int8 && tokens >= kFewestTokensForFast;
    return pays ? wanted : Precision::kAccurate;
  }

  int64_t FilterBytes(const Convolution& convolution) const override {
    return cpu::FilterBytes(convolution);
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override { return AllocateHost(bytes); }

  int64_t WeightBytes(const HostWeight& weight, Precision precision) const override {
    return CpuWeight::Bytes(weight.type(), precision);
  }

  absl::StatusOr<std::unique_ptr<ResidentWeight>> LoadWeight(
      std::shared_ptr<const HostWeight> weight, Precision precision) override {
    return CpuWeight::Load(*weight, precision, pool_);
  }

 private:
  DeviceInfo info_{.id = "cpu",
                   .name = ProcessorName(),
                   .memory_bytes = TotalMemory(),
                   .max_head_dim = AttentionOp::kMaxHeadDim};
  ThreadPool pool_;
  std::shared_ptr<BufferPool> results_ = BufferPool::Create(AllocateHost, kIdleResultBytes);
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> OpenCpuDevice(int threads) {
  return std::make_unique<cpu::CpuDevice>(threads > 0 ? threads : cpu::UsableCores());
}

}  // namespace ternd
