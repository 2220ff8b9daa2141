#pragma once

#include <cuda.h>

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/core/portable.h"

namespace ternd::cuda::sm90 {

// Every tile in shared memory has rows of this many bytes, swizzled in runs of eight rows.
inline constexpr int kTileRowBytes = 128;

// Where byte `column` of row `row` lies in such a tile, or in one with longer rows.
TERND_HOST_DEVICE constexpr int Swizzled(int row, int column, int row_bytes = kTileRowBytes) {
  return row * row_bytes + (column ^ (row % 8 * 16));
}

// Two blocks load half of a shared tile each, and TMA sends both halves to both.
inline constexpr int kCluster = 2;

struct TensorAxis {
  int64_t size;
  int64_t stride_bytes;  // A multiple of 16.
  int box = 1;           // How much of it one copy takes.
};

// Describes rows of `row_bytes` to TMA, for copies that take kTileRowBytes of each row. The first
// of `axes` varies fastest in a tile. Coordinates within a row count bytes, and whatever lies
// outside the tensor arrives as zeros.
absl::StatusOr<CUtensorMap> MakeTensorMap(const void* data, int64_t row_bytes,
                                          absl::Span<const TensorAxis> axes);

}  // namespace ternd::cuda::sm90
