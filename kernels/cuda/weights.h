#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/core/portable.h"
#include "kernels/core/types.h"
#include "kernels/core/views.h"
#include "kernels/cuda/runtime.h"
#include "kernels/formats/tq2_0_g128.h"

namespace ternd::cuda {

inline constexpr int kSlabRows = 64;
inline constexpr int kGroupColumns = TernaryBlock::kWeights;

// 64 rows by 128 columns of ternary weights, in the order in which 128 threads hold them as the
// left operand of tensor-core products. Thread 32w + 4g + q has rows 16w + g and 16w + g + 8.
struct alignas(16) PackedGroup {
  // [thread][half of the columns][row]. Bits 2i and 2i + 16 of a word start the codes of columns
  // 8i + 2q and 8i + 2q + 1 of that half. A code's low bit is "not zero", and its high bit the
  // sign.
  uint32_t codes[128][2][2];
  // [thread / 4][row], in F16: half of d, over the row's step.
  uint16_t scales[32][2];
};
static_assert(sizeof(PackedGroup) == kSlabRows * sizeof(TernaryBlock));

enum class WeightEncoding : uint8_t {
  kTernary,  // PackedGroup[slabs][groups]
  kF16,      // F16[rows][columns], for a weight that is not ternary.
  kInt8,     // int8[rows][columns], as ops/rotation.h defines, for fast mode.
};

// A weight in device memory. Row n of the matrix is row n of `values` times steps[n]. But for
// kInt8, the steps are powers of two that hold each row's L2 norm under kPackedRowNorm.
struct WeightView {
  static constexpr float kPackedRowNorm = 128;

  std::byte* values = nullptr;
  float* steps = nullptr;  // Padded to whole slabs.
  int rows = 0, columns = 0;
  WeightEncoding encoding = WeightEncoding::kTernary;

  Precision precision() const {
    return encoding == WeightEncoding::kInt8 ? Precision::kFast : Precision::kAccurate;
  }

  TERND_HOST_DEVICE int slabs() const { return CeilDiv(rows, kSlabRows); }
  TERND_HOST_DEVICE int groups() const { return columns / kGroupColumns; }

  TERND_HOST_DEVICE PackedGroup* Slab(int slab) const {
    return reinterpret_cast<PackedGroup*>(values) + int64_t{slab} * groups();
  }

  int64_t value_bytes() const {
    if (encoding == WeightEncoding::kInt8) return int64_t{rows} * columns;
    if (encoding == WeightEncoding::kF16) return int64_t{rows} * columns * SizeOf(DType::kF16);
    return int64_t{slabs()} * groups() * int64_t{sizeof(PackedGroup)};
  }
  int64_t step_bytes() const { return int64_t{slabs()} * kSlabRows * int64_t{sizeof(float)}; }
};

// Fills `weight` from the uploaded blocks, which are in device memory.
absl::Status LaunchEncodeWeight(const TernaryBlock* blocks, const WeightView& weight,
                                const Queue& queue);

// The same for kF16, from a matrix without gaps between its rows.
absl::Status LaunchEncodeWeight(const Matrix& values, const WeightView& weight, const Queue& queue);

}  // namespace ternd::cuda
