#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "absl/types/span.h"
#include "tests/reference/host_tensor.h"

namespace ternd::test {

using Lengths = std::vector<int64_t>;

inline Lengths Offsets(const Lengths& lengths) {
  Lengths offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

// Rows lie along the last axis.
inline absl::Span<float> Rows(reference::HostTensor& tensor, int64_t first, int64_t count = 1) {
  const int64_t dim = tensor.shape.back();
  return absl::MakeSpan(tensor.values).subspan(first * dim, count * dim);
}

}  // namespace ternd::test
