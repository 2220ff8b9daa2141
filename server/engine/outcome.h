#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "kernels/core/tensor.h"
#include "kernels/core/types.h"

namespace ternd {

// Why the CPU runs a call in the place of a GPU.
struct Fallback {
  enum class Reason : uint8_t { kNoGpu, kUnsupported, kWeightsTooLarge };

  Reason reason;
  std::string detail;
};

// Where and how a call runs.
struct Placement {
  std::string device;  // Empty for a call that reached none.
  Precision precision = Precision::kAccurate;
  std::optional<Fallback> fallback;
};

struct StageTimes {
  using Seconds = std::chrono::duration<double>;

  Seconds queue{}, weights{}, upload{}, compute{}, download{};
};

// What became of a compute call. The fields after `placement` hold only if `status` is OK.
struct Outcome {
  absl::Status status;
  Placement placement;
  StageTimes times;
  Shape shape;
  DType dtype = DType::kF32;
  bool is_bytes = false;  // If so, the elements are bytes and `dtype` means nothing.
  absl::Cord bytes;
};

}  // namespace ternd
