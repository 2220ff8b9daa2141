#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/core/types.h"
#include "kernels/formats/tq2_0_g128.h"

namespace ternd {

// A new format is an enumerator here, and a row of the table in weight_format.cc.
enum class WeightFormat : uint8_t {
  kTq2_0_g128,
  kTq1_0,
  kTq2_0,
  kQ1_0,
  kQ2_0,
  kPq2_0,
  kPtq1_0,
  kF32,
  kF16,
  kBf16,
};

// A row of a weight is a sequence of runs: the fewest whole blocks that hold a multiple of 128
// weights. A run's bytes may lie at any address.
struct FormatTraits {
  static constexpr int kMostRunWeights = 256;

  WeightFormat format;
  std::string_view name;  // The one that clients use, such as "tq2_0_g128".
  int run_weights, run_bytes;
  std::optional<DType> dtype;  // Of a dense format's elements.

  void (*decode)(const uint8_t* run, float* to);

  // Writes a block for each 128 weights, or returns false if they are not all -d, 0 or +d. Only a
  // dense format's d can need rounding.
  bool (*to_ternary)(const uint8_t* run, TernaryBlock* to);
};

const FormatTraits& TraitsOf(WeightFormat format);

inline std::string_view Name(WeightFormat format) { return TraitsOf(format).name; }
absl::StatusOr<WeightFormat> ParseWeightFormat(std::string_view name);

}  // namespace ternd
