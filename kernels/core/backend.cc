#include "kernels/core/backend.h"

#include "absl/status/status_macros.h"

namespace ternd {

absl::StatusOr<Tensor> Backend::As(DType dtype, const Tensor& tensor) {
  if (tensor.dtype == dtype) return tensor;
  ABSL_ASSIGN_OR_RETURN(Tensor converted, workspace().NewTensor(dtype, tensor.shape));
  if (tensor.bytes() > 0) {
    ABSL_RETURN_IF_ERROR(Convert(tensor.AsMatrix(), converted.AsMatrix()));
  }
  return converted;
}

absl::Status Backend::F16Overflow() {
  return absl::OutOfRangeError(
      "the result has values beyond 65504, the largest in F16; set out_dtype to F32 or BF16");
}

}  // namespace ternd
