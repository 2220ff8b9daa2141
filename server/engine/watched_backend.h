#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <utility>

#include "kernels/core/backend.h"

namespace ternd {

// Passes each step on to a backend. So any op stops at its next step once its caller has left, and
// another thread can tell that a step does not return.
class WatchedBackend final : public Backend {
 public:
  using Clock = std::chrono::steady_clock;

  explicit WatchedBackend(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  // While this says yes, all but Wait() return Cancelled and do nothing. It may be empty.
  void StopWhen(std::function<bool()> is_abandoned) { is_abandoned_ = std::move(is_abandoned); }

  // For how long the present step or wait has lasted, or zero. Thread-safe.
  Clock::duration TimeInStep() const {
    const Clock::time_point start = step_start_;
    return start == kIdle ? Clock::duration::zero() : Clock::now() - start;
  }

  Workspace& workspace() override { return backend_->workspace(); }
  DType activation_dtype() const override { return backend_->activation_dtype(); }

  absl::Status Upload(const absl::Cord& bytes, Tensor& tensor) override;
  absl::StatusOr<absl::Cord> Download(const Tensor& tensor) override;
  absl::Status Wait() override;
  absl::Status Pace() override;
  absl::Status Convert(const Matrix& from, const Matrix& to) override;
  absl::StatusOr<Operand> Prepare(const Matrix& x, Precision precision) override;
  absl::StatusOr<Operand> NormModulate(const NormModulateStep& step, Precision precision) override;
  absl::Status PackFilter(const Convolution& convolution, const Matrix& weight,
                          std::byte* filter) override;
  absl::Status Convolve(const ConvStep& step) override;
  absl::Status Project(const Operand& x, const ResidentWeight& weight,
                       const Epilogue& epilogue) override;
  absl::Status Attend(const AttendStep& step) override;
  absl::Status Silu(const Matrix& x) override;
  absl::Status FillNoise(uint64_t seed, const Matrix& out) override;

 private:
  static constexpr Clock::time_point kIdle = Clock::time_point::max();

  template <class Method, class... Args>
  auto Timed(Method method, Args&... args);
  template <class Method, class... Args>
  auto Step(Method method, Args&... args);

  const std::unique_ptr<Backend> backend_;
  std::function<bool()> is_abandoned_;
  std::atomic<Clock::time_point> step_start_ = kIdle;
};

}  // namespace ternd
