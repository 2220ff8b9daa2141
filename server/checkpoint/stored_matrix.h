#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/formats/host_weight.h"
#include "server/checkpoint/checkpoint.h"

// From a checkpoint's linear layers to weights. All of these point into the checkpoint.
namespace ternd::checkpoint {

// A linear layer's matrix: one tensor in any weight format, or the three of an MLX pack.
struct StoredMatrix {
  // Returns InvalidArgument if the module is missing or is no such matrix.
  static absl::StatusOr<StoredMatrix> Find(const Checkpoint& checkpoint, const std::string& module);

  const StoredTensor* values;
  const StoredTensor *scales = nullptr, *biases = nullptr;  // Of a pack.
  int64_t rows = 0, columns = 0;
};

// How to make one weight. Reading takes little more memory than the weight itself.
struct WeightPlan {
  struct Rows {
    StoredMatrix matrix;
    int64_t first, count;
  };

  // Returns InvalidArgument, naming the tensor, if it is not ternary where it must be.
  absl::StatusOr<HostWeight> Read() const;

  // Ternary, or else the format of every part. It may be larger than they are: the rest is zeros.
  WeightType type;
  std::vector<Rows> parts;  // From top to bottom.
};

}  // namespace ternd::checkpoint
