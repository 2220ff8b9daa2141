#include "kernels/core/backend.h"

#include <string>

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

absl::StatusOr<const std::byte*> Backend::UploadBytes(absl::Cord bytes) {
  Tensor words{DType::kF32};
  const int64_t count = CeilDiv(std::ssize(bytes), SizeOf(words.dtype));
  ABSL_ASSIGN_OR_RETURN(words.shape, Shape::Make("an upload", {count}));
  bytes.Append(std::string(words.bytes() - bytes.size(), 0));
  ABSL_RETURN_IF_ERROR(Upload(bytes, words));
  return words.data;
}

absl::Status Backend::F16Overflow() {
  return absl::OutOfRangeError(
      "the result has values beyond 65504, the largest in F16; set out_dtype to F32 or BF16");
}

}  // namespace ternd
