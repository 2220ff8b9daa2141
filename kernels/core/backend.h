#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/core/image_steps.h"
#include "kernels/core/steps.h"
#include "kernels/core/tensor.h"
#include "kernels/core/weight.h"
#include "kernels/core/workspace.h"

namespace ternd {

// An ordered stream of fused steps on one device, with its own workspace. One thread at a time.
//
// A step may return before it has run: what it reads must live until Wait() returns. Steps trust
// their arguments, which the ops validate, and only the transfers accept empty ones. The same
// steps on the same values give the same bits.
class Backend {
 public:
  virtual ~Backend() = default;

  // Holds every tensor and operand that the steps return.
  virtual Workspace& workspace() = 0;

  // The type in which steps hand activations to each other.
  virtual DType activation_dtype() const = 0;

  // Places `tensor` in the workspace and fills it with `bytes`, which has exactly its size.
  virtual absl::Status Upload(const absl::Cord& bytes, Tensor& tensor) = 0;

  // Waits as Wait() does, and returns the tensor's bytes, which outlive the backend.
  virtual absl::StatusOr<absl::Cord> Download(const Tensor& tensor) = 0;

  // Waits for every step so far. Where a step had a finite result too large for its F16 output,
  // that step or this call returns F16Overflow(). The backend stays usable.
  virtual absl::Status Wait() = 0;

  // Waits at least for the steps before the previous Pace(). A loop that calls it keeps the device
  // busy, yet is never so far ahead that it could not stop soon. It may fail as Wait() does.
  virtual absl::Status Pace() { return Wait(); }

  // to = from, rounded to nearest even. The shapes match.
  virtual absl::Status Convert(const Matrix& from, const Matrix& to) = 0;

  // Each makes an operand, a multiple of 128 wide, for weights of the given precision.
  virtual absl::StatusOr<Operand> Prepare(const Matrix& x, Precision precision) = 0;
  virtual absl::StatusOr<Operand> NormModulate(const NormModulateStep& step,
                                               Precision precision) = 0;

  // A filter takes Device::FilterBytes(), is aligned to kBufferAlignment, and serves every backend
  // of the device. Its convolution has one group, no depth, and otherwise at most three taps and a
  // padding of one, with no stride or dilation.
  virtual absl::Status PackFilter(const Convolution& convolution, const Matrix& weight,
                                  std::byte* filter) = 0;
  virtual absl::Status Convolve(const ConvStep& step) = 0;

  // Computes x W^T and hands it to the epilogue.
  virtual absl::Status Project(const Operand& x, const ResidentWeight& weight,
                               const Epilogue& epilogue) = 0;

  virtual absl::Status Attend(const AttendStep& step) = 0;

  // x = x / (1 + exp(-x)), in F32.
  virtual absl::Status Silu(const Matrix& x) = 0;

  // The seed's noise, which ops/noise.h defines. `out` has fewer than 2^32 elements, of F32.
  virtual absl::Status FillNoise(uint64_t seed, const Matrix& out) = 0;

  // `tensor` itself if it has that type, or else a converted copy in the workspace.
  absl::StatusOr<Tensor> As(DType dtype, const Tensor& tensor);

  // Upload(), for what is not a tensor of numbers.
  absl::StatusOr<const std::byte*> UploadBytes(absl::Cord bytes);

 protected:
  static absl::Status F16Overflow();
};

}  // namespace ternd
