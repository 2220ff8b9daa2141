#include "server/checkpoint/checkpoint.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace ternd::checkpoint {

absl::Status StoredTensor::Error(std::string_view predicate) const {
  return file->Error(absl::StrCat("tensor ", Printable(name), " ", predicate));
}

absl::StatusOr<DType> StoredTensor::FloatType() const {
  if (format && TraitsOf(*format).dtype) return *TraitsOf(*format).dtype;
  return Error(absl::StrCat("has type ", Printable(type), "; it must be F32, F16 or BF16"));
}

absl::Status Checkpoint::Add(StoredTensor tensor) {
  const int64_t size = tensor.file->size();
  if (tensor.offset > size || tensor.bytes > size - tensor.offset) {
    return tensor.Error(
        absl::StrFormat("has %d bytes from byte %d on, but the file has only %d; it is truncated",
                        tensor.bytes, tensor.offset, size));
  }
  if (tensors.contains(tensor.name)) return tensor.Error("is given twice");
  if (tensors.size() == kMaxTensors) {
    return Error(absl::StrFormat("it has more than %d tensors", kMaxTensors));
  }
  std::string key = tensor.name;
  tensors.emplace(std::move(key), std::move(tensor));
  return absl::OkStatus();
}

const StoredTensor* Checkpoint::Find(std::string_view tensor) const {
  const auto found = tensors.find(tensor);
  return found == tensors.end() ? nullptr : &found->second;
}

absl::Status Checkpoint::Error(std::string_view message) const {
  return absl::InvalidArgumentError(absl::StrCat(name, ": ", message));
}

absl::Status ReadTensors(const SharedFile& file, Checkpoint& checkpoint) {
  ABSL_ASSIGN_OR_RETURN(const std::string start,
                        file->Read(0, std::min<int64_t>(file->size(), 32)));
  if (start.starts_with("GGUF")) return ReadGguf(file, checkpoint);
  if (start.starts_with("PK\3\4")) return RefusePickle(file->name());
  if (start.starts_with("version https://git-lfs")) {
    return file->Error("it is a Git LFS pointer; fetch the file itself with `git lfs pull`");
  }
  if (file->name().ends_with(".gguf")) return file->Error("it does not start with GGUF");
  return ReadSafetensors(file, checkpoint);
}

absl::Status RefusePickle(std::string_view name) {
  return absl::InvalidArgumentError(absl::StrCat(
      name,
      ": it is a PyTorch pickle, and those are not read, since they can run code. Bonsai Image has "
      "the same weights as safetensors in prism-ml/bonsai-image-ternary-4B-mlx-2bit and "
      "prism-ml/bonsai-image-binary-4B-mlx-1bit"));
}

}  // namespace ternd::checkpoint
