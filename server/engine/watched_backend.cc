#include "server/engine/watched_backend.h"

#include "absl/cleanup/cleanup.h"

namespace ternd {

template <class Method, class... Args>
auto WatchedBackend::Timed(Method method, Args&... args) {
  step_start_ = Clock::now();
  const absl::Cleanup end = [this] { step_start_ = kIdle; };
  return std::invoke(method, *backend_, args...);
}

template <class Method, class... Args>
auto WatchedBackend::Step(Method method, Args&... args) {
  using Result = decltype(Timed(method, args...));
  if (is_abandoned_ && is_abandoned_()) return Result(absl::CancelledError("the caller left"));
  return Timed(method, args...);
}

absl::Status WatchedBackend::Upload(const absl::Cord& bytes, Tensor& tensor) {
  return Step(&Backend::Upload, bytes, tensor);
}

absl::StatusOr<absl::Cord> WatchedBackend::Download(const Tensor& tensor) {
  return Step(&Backend::Download, tensor);
}

absl::Status WatchedBackend::Wait() { return Timed(&Backend::Wait); }

absl::Status WatchedBackend::Pace() { return Step(&Backend::Pace); }

absl::Status WatchedBackend::Convert(const Matrix& from, const Matrix& to) {
  return Step(&Backend::Convert, from, to);
}

absl::StatusOr<Operand> WatchedBackend::Prepare(const Matrix& x, Precision precision) {
  return Step(&Backend::Prepare, x, precision);
}

absl::StatusOr<Operand> WatchedBackend::NormModulate(const NormModulateStep& step,
                                                     Precision precision) {
  return Step(&Backend::NormModulate, step, precision);
}

absl::Status WatchedBackend::PackFilter(const Convolution& convolution, const Matrix& weight,
                                        std::byte* filter) {
  return Step(&Backend::PackFilter, convolution, weight, filter);
}

absl::Status WatchedBackend::Convolve(const ConvStep& step) {
  return Step(&Backend::Convolve, step);
}

absl::Status WatchedBackend::Project(const Operand& x, const ResidentWeight& weight,
                                     const Epilogue& epilogue) {
  return Step(&Backend::Project, x, weight, epilogue);
}

absl::Status WatchedBackend::Attend(const AttendStep& step) { return Step(&Backend::Attend, step); }

absl::Status WatchedBackend::Silu(const Matrix& x) { return Step(&Backend::Silu, x); }

absl::Status WatchedBackend::FillNoise(uint64_t seed, const Matrix& out) {
  return Step(&Backend::FillNoise, seed, out);
}

}  // namespace ternd
