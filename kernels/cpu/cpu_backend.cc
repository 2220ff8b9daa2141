#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/cpu/attend.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/convolve.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/operand.h"
#include "kernels/cpu/project.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/split.h"
#include "kernels/ops/noise.h"

namespace ternd::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(ThreadPool& pool, std::shared_ptr<BufferPool> results)
      : context_{pool, Workspace(AllocateHost)}, results_(std::move(results)) {}

  Workspace& workspace() override { return context_.workspace; }

  DType activation_dtype() const override {
    return NativeDotProducts().bf16 ? DType::kBF16 : DType::kF32;
  }

  absl::Status Upload(const absl::Cord& bytes, Tensor& tensor) override {
    ABSL_ASSIGN_OR_RETURN(tensor.data, workspace().Allocate(tensor.bytes()));
    char* to = reinterpret_cast<char*>(tensor.data);
    for (const std::string_view piece : bytes.Chunks()) to = std::ranges::copy(piece, to).out;
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Cord> Download(const Tensor& tensor) override {
    ABSL_RETURN_IF_ERROR(Wait());
    ABSL_ASSIGN_OR_RETURN(BufferPool::Loan loan, results_->Borrow(tensor.bytes()));
    const Split bytes{tensor.bytes(), int64_t{1} << 20};
    context_.pool.ForEach(bytes.parts(), [&](int64_t part, int /*thread*/) {
      std::memcpy(loan.get() + bytes.First(part), tensor.data + bytes.First(part),
                  bytes.Count(part));
    });
    return AsCord(std::move(loan), tensor.bytes());
  }

  absl::Status Wait() override {
    return context_.overflowed.exchange(false) ? F16Overflow() : absl::OkStatus();
  }

  absl::Status Convert(const Matrix& from, const Matrix& to) override {
    constexpr int64_t kPiece = 1024;
    const Split columns{from.columns, kPiece};
    context_.pool.ForEachRow(from.rows, from.columns, [&](int64_t row, int /*thread*/) {
      float values[kPiece];
      for (int64_t i = 0; i < columns.parts(); ++i) {
        Widen(from.At(row, columns.First(i)), from.dtype, columns.Count(i), values);
        context_.Store(values, columns.Count(i), to.dtype, to.At(row, columns.First(i)));
      }
    });
    return absl::OkStatus();
  }

  absl::StatusOr<Operand> Prepare(const Matrix& x, Precision precision) override {
    return ChunkedOperand::Make(context_, x, precision, [&](int64_t token, float* values) {
      Widen(x.At(token), x.dtype, x.columns, values);
    });
  }

  absl::StatusOr<Operand> NormModulate(const NormModulateStep& step, Precision precision) override {
    const Matrix normed{nullptr, activation_dtype(), step.stream.rows, step.stream.columns};
    return ChunkedOperand::Make(context_, normed, precision, [&](int64_t token, float* values) {
      cpu::NormModulate(step, token, values);
    });
  }

  absl::Status PackFilter(const Convolution& convolution, const Matrix& weight,
                          std::byte* filter) override {
    return cpu::PackFilter(context_, convolution, weight, filter);
  }

  absl::Status Convolve(const ConvStep& step) override { return cpu::Convolve(context_, step); }

  absl::Status Project(const Operand& x, const ResidentWeight& weight,
                       const Epilogue& epilogue) override {
    return cpu::Project(context_, x, static_cast<const CpuWeight&>(weight), epilogue);
  }

  absl::Status Attend(const AttendStep& step) override { return cpu::Attend(context_, step); }

  absl::Status Silu(const Matrix& x) override {
    return Transform(x,
                     [](int64_t, int64_t, float value) { return value / (1 + std::exp(-value)); });
  }

  absl::Status FillNoise(uint64_t seed, const Matrix& out) override {
    return Transform(out, [&](int64_t token, int64_t channel, const float& /*unwritten*/) {
      return NoiseAt(seed, token, channel, out.rows, out.columns);
    });
  }

 private:
  // Replaces each element of an F32 matrix by `function(row, column, element)`.
  template <class Function>
  absl::Status Transform(const Matrix& x, const Function& function) {
    context_.pool.ForEachRow(x.rows, x.columns, [&](int64_t row, int /*thread*/) {
      auto* const values = reinterpret_cast<float*>(x.At(row));
      for (int64_t i = 0; i < x.columns; ++i) values[i] = function(row, i, values[i]);
    });
    return absl::OkStatus();
  }

  Context context_;
  std::shared_ptr<BufferPool> results_;
};

}  // namespace

std::unique_ptr<Backend> NewCpuBackend(ThreadPool& pool, std::shared_ptr<BufferPool> results) {
  return std::make_unique<CpuBackend>(pool, std::move(results));
}

}  // namespace ternd::cpu
