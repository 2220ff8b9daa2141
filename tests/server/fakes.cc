#include "tests/server/fakes.h"

#include <cstdlib>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/store/weight_upload.h"

namespace ternd {
namespace {

absl::StatusOr<Buffer> Allocate(int64_t bytes) {
  return Buffer(static_cast<std::byte*>(std::aligned_alloc(kBufferAlignment, bytes)),
                [](std::byte* data) { std::free(data); });
}

absl::Status NoKernels() { return absl::UnimplementedError("a fake backend has no kernels"); }

class FakeBackend final : public Backend {
 public:
  explicit FakeBackend(const FakeDevice& device) : device_(device) {}

  Workspace& workspace() override { return workspace_; }
  DType activation_dtype() const override { return DType::kF32; }

  absl::Status Upload(const absl::Cord& bytes, Tensor& tensor) override {
    ABSL_ASSIGN_OR_RETURN(tensor.data, workspace_.Allocate(tensor.bytes()));
    std::ignore = absl::CopyCordToSpan(bytes, {reinterpret_cast<char*>(tensor.data), bytes.size()});
    return absl::OkStatus();
  }
  absl::StatusOr<absl::Cord> Download(const Tensor& tensor) override {
    return absl::Cord(std::string_view(reinterpret_cast<char*>(tensor.data), tensor.bytes()));
  }
  absl::Status Wait() override { return device_.on_wait(); }

  // NOLINTBEGIN(readability-named-parameter)
  absl::Status Convert(const Matrix&, const Matrix&) override { return NoKernels(); }
  absl::StatusOr<Operand> Prepare(const Matrix&, Precision) override { return NoKernels(); }
  absl::StatusOr<Operand> NormModulate(const NormModulateStep&, Precision) override {
    return NoKernels();
  }
  absl::Status Project(const Operand&, const ResidentWeight&, const Epilogue&) override {
    return NoKernels();
  }
  absl::Status Attend(const AttendStep&) override { return NoKernels(); }
  absl::Status Silu(const Matrix&) override { return NoKernels(); }
  absl::Status FillNoise(uint64_t, const Matrix&) override { return NoKernels(); }
  absl::Status PackFilter(const Convolution&, const Matrix&, std::byte*) override {
    return NoKernels();
  }
  absl::Status Convolve(const ConvStep&) override { return NoKernels(); }
  // NOLINTEND(readability-named-parameter)

 private:
  const FakeDevice& device_;
  Workspace workspace_{Allocate};
};

class FakeWeight final : public ResidentWeight {
 public:
  FakeWeight(FakeDevice& device, const HostWeight& weight, Precision precision)
      : ResidentWeight(weight.type().rows(), weight.type().columns(), precision),
        device_(device),
        bytes_(device.WeightBytes(weight, precision)) {
    device_.loaded_bytes += bytes_;
  }
  ~FakeWeight() override { device_.loaded_bytes -= bytes_; }

 private:
  FakeDevice& device_;
  int64_t bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> FakeDevice::NewBackend() {
  return std::make_unique<FakeBackend>(*this);
}

absl::StatusOr<std::unique_ptr<ResidentWeight>> FakeDevice::LoadWeight(
    std::shared_ptr<const HostWeight> weight, Precision precision) {
  if (WeightBytes(*weight, precision) > *FreeMemory()) {
    return absl::ResourceExhaustedError("the device is out of memory");
  }
  return std::make_unique<FakeWeight>(*this, *weight, precision);
}

WeightType RowsOf128(int64_t rows) {
  return WeightType::Make(WeightFormat::kTq2_0_g128, {rows, 128}).value();
}

absl::StatusOr<WeightStore::Receipt> Upload(WeightStore& store, int64_t rows, char fill) {
  WeightUpload upload(store, RowsOf128(rows));
  ABSL_RETURN_IF_ERROR(upload.Append(absl::Cord(std::string(rows * kRowBytes, fill))));
  return std::move(upload).Commit();
}

}  // namespace ternd
