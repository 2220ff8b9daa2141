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

// One sequence of a jagged tensor.
inline reference::HostTensor Slice(reference::HostTensor tensor, const Lengths& offsets,
                                   int64_t sequence) {
  const int64_t tokens = offsets[sequence + 1] - offsets[sequence];
  const int64_t heads = tensor.shape[1];
  const absl::Span<float> rows = Rows(tensor, offsets[sequence] * heads, tokens * heads);
  return {tensor.dtype, {tokens, heads, tensor.shape[2]}, {rows.begin(), rows.end()}};
}

}  // namespace ternd::test
