#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/tensor.h"
#include "kernels/formats/weight_format.h"
#include "server/checkpoint/file.h"

namespace ternd::checkpoint {

// Where a tensor lies. If it has a size in bytes, those are known to be within the file.
struct StoredTensor {
  // InvalidArgument, naming the file and the tensor, as in "FILE: tensor NAME <predicate>".
  absl::Status Error(std::string_view predicate) const;

  // Returns InvalidArgument unless its elements are F32, F16 or BF16.
  absl::StatusOr<DType> FloatType() const;

  std::string name;
  SharedFile file;
  std::string type;                    // As the file spells it.
  std::optional<WeightFormat> format;  // Unless no format reads that type.
  Shape shape;                         // Outermost axis first.
  int64_t offset = 0, bytes = 0;
};

// What the tensors do not say.
struct Settings {
  std::optional<double> eps, rope_theta;
  std::optional<std::array<int64_t, 4>> rope_axes;
  std::optional<double> batch_norm_eps;  // A VAE's, like the next.
  std::optional<int64_t> norm_groups;
};

// The headers of the files of one network.
struct Checkpoint {
  // A hundred times as many as the largest FLUX.2 has.
  static constexpr size_t kMaxTensors = 1 << 16;

  // Checks the tensor against its file's size, and its name against the others'.
  absl::Status Add(StoredTensor tensor);

  const StoredTensor* Find(std::string_view tensor) const;  // Null if there is none.

  // InvalidArgument, naming the checkpoint.
  absl::Status Error(std::string_view message) const;

  std::string name;  // Of its one file, or of the index of its shards.
  std::map<std::string, StoredTensor, std::less<>> tensors;
  Settings settings;
};

// Each adds to `checkpoint`, or returns InvalidArgument, naming the file and any tensor at fault.
absl::Status ReadSafetensors(const SharedFile& file, Checkpoint& checkpoint);
absl::Status ReadGguf(const SharedFile& file, Checkpoint& checkpoint);
absl::Status ReadConfig(const File& file, Checkpoint& checkpoint);  // diffusers' config.json.

// Whichever of the first two the file's content calls for.
absl::Status ReadTensors(const SharedFile& file, Checkpoint& checkpoint);

// The file of each tensor, from a *.safetensors.index.json.
absl::StatusOr<std::map<std::string, std::string>> ReadShardIndex(const File& file);

// The error for a PyTorch pickle.
absl::Status RefusePickle(std::string_view name);

}  // namespace ternd::checkpoint
