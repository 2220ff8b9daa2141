#pragma once

#include <cstdint>

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/operand.h"
#include "kernels/ops/rotation.h"

// One row of a GEMM operand, held in the registers of a block, and the ways to encode it.
namespace ternd::cuda {

// A thread's share of the row. Each warp holds 1024 columns as four runs of 256, and each lane
// eight consecutive columns of every run. Columns beyond the row's end are zero.
struct RowPart {
  static constexpr int kRuns = 4;
  static constexpr int kRunColumns = kWarp * Octet::kSize;
  static constexpr int kWarpColumns = kRuns * kRunColumns;
  static constexpr int kMaxThreads = kMaxOperandColumns / kWarpColumns * kWarp;

  static Grid GridFor(int64_t rows, int64_t columns) {
    return {dim3(rows), static_cast<int>(CeilDiv(columns, kWarpColumns)) * kWarp};
  }

  template <class T>
  __device__ static RowPart Load(const Matrix& matrix, int64_t index) {
    RowPart row{static_cast<int>(matrix.columns)};
    const T* from = reinterpret_cast<const T*>(matrix.data) + index * matrix.row_stride;
    row.ForEach([&](Octet& octet, int column) { octet = LoadOctet(from + column); });
    return row;
  }

  // Calls `use(octet, first_column)` for the octets inside the row.
  template <class Use>
  __device__ void ForEach(Use use) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column =
          threadIdx.x / kWarp * kWarpColumns + run * kRunColumns + Lane() * Octet::kSize;
      if (column < columns) use(runs[run], column);
    }
  }

  // Over the whole row.
  template <class Reducer>
  __device__ float Reduce(Reducer reduce, float (&scratch)[kWarp]) const {
    float result = 0;
#pragma unroll
    for (const Octet& run : runs) result = Fold(result, run, reduce);
    return ReduceBlock(result, reduce, scratch);
  }

  int columns;
  Octet runs[kRuns] = {};
};
static_assert(RowPart::kWarpColumns == kMaxRotationBlock);

// FlippedColumns() for the 32 columns of each lane, from the top bit down.
struct LaneFlips {
  constexpr LaneFlips() {
    for (int column = 0; column < kMaxRotationBlock; ++column) {
      uint32_t& word = of_lane[column / Octet::kSize % kWarp];
      word = word << 1 | (FlippedColumns(column / 32) >> (column % 32) & 1);
    }
  }
  uint32_t of_lane[kWarp] = {};
};
static __device__ const LaneFlips kLaneFlips;

// A 16 x 16 Hadamard matrix, which does not mix along the index bits in `kept`.
class Hadamard16 {
 public:
  __device__ explicit Hadamard16(int kept) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = Lane() / 4, column = Lane() % 4 * 2 + i / 2;
      const float entry = __popc(row & column & ~kept) % 2 == 0 ? 1 : -1;
      left_[i] = (row ^ column) & kept ? 0 : entry;
    }
  }

  // out = H x^T, where a lane has columns 2q, 2q + 1, 8 + 2q and 9 + 2q of row g of x[8, 16].
  __device__ void Multiply(float x0, float x1, float x8, float x9, float (&out)[4]) const {
    Mma16x8x8Tf32(out, left_, x0, x1);
    Mma16x8x8Tf32(out, {left_[0], -left_[1], left_[2], -left_[3]}, x8, x9);
  }

 private:
  float left_[4];  // Of the left half, whose upper and lower squares are equal.
};

// Steps 1 and 2 of ops/rotation.h. A run is a 16 x 16 matrix X, and its transform is H X H: two
// tensor-core products, each of which also transposes, so that every value ends where it began.
__device__ inline void Rotate(RowPart& row) {
  const int block = RotationBlock(row.columns);
  uint32_t flips = kLaneFlips.of_lane[Lane()];
  // Bit 2 of the second product's index is bit 7 of the column.
  const Hadamard16 first(0), second(block < RowPart::kRunColumns ? 4 : 0);
#pragma unroll
  for (int run = 0; run < RowPart::kRuns; ++run) {
    Octet x = row.runs[run];
#pragma unroll
    for (float& value : x.values) {
      value = __uint_as_float(__float_as_uint(value) ^ (flips & 0x80000000));
      flips <<= 1;
    }
    float low[4] = {}, high[4] = {}, even[4] = {}, odd[4] = {};
    first.Multiply(x[0], x[1], x[2], x[3], low);
    first.Multiply(x[4], x[5], x[6], x[7], high);
    second.Multiply(low[0], low[1], high[0], high[1], even);
    second.Multiply(low[2], low[3], high[2], high[3], odd);
    row.runs[run] = {even[0], even[1], odd[0], odd[1], even[2], even[3], odd[2], odd[3]};
  }
  // Larger blocks mix whole runs.
#pragma unroll
  for (int distance = 1; distance < RowPart::kRuns; distance *= 2) {
    if (block <= distance * RowPart::kRunColumns) break;
#pragma unroll
    for (int run = 0; run < RowPart::kRuns; ++run) {
      if (run & distance) continue;
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i) {
        const float a = row.runs[run][i], b = row.runs[run + distance][i];
        row.runs[run][i] = a + b;
        row.runs[run + distance][i] = a - b;
      }
    }
  }
}

// Each encoder writes row `index` of a dense matrix, and returns the step by which to multiply it.

__device__ inline float EncodeInt8(RowPart& row, std::byte* matrix, int64_t index) {
  __shared__ float scratch[kWarp];
  Rotate(row);
  const float step = ExactStep(row.Reduce(LargestMagnitude{}, scratch), kLargestInt8);
  const float multiplier = Inverse(step);
  row.ForEach([&](const Octet& x, int column) {
    *reinterpret_cast<uint2*>(matrix + index * row.columns + column) = PackInt8(x, multiplier);
  });
  return step;
}

// Holds the row's L2 norm under `norm`, a power of two.
template <class Half>
__device__ float EncodeScaled(RowPart& row, float norm, std::byte* matrix, int64_t index) {
  __shared__ float scratch[kWarp];
  const float norm_bound = row.Reduce(LargestMagnitude{}, scratch) * sqrtf(row.columns);
  const float step = PowerOfTwoStep(norm_bound, norm);
  const float multiplier = 1 / step;
  row.ForEach([&](const Octet& x, int column) {
    StoreOctet(reinterpret_cast<Half*>(matrix) + index * row.columns + column, x * multiplier);
  });
  return step;
}

}  // namespace ternd::cuda
