#include "kernels/cpu/cpu_weight.h"

#include <algorithm>
#include <numeric>

#include "absl/status/status_macros.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/operand.h"
#include "kernels/cpu/simd/quantize.h"
#include "kernels/cpu/simd/strips.h"
#include "kernels/cpu/split.h"
#include "kernels/ops/rotation.h"

namespace ternd::cpu {
namespace {

constexpr int64_t kDenseChunk = kChunkWords * ValuesPerWord(Encoding::kInt16);

// Rows past the end are zeros.
const TernaryBlock& BlockAt(const HostWeight& weight, int64_t row, int64_t group) {
  static constexpr TernaryBlock kZeros{};
  const int64_t groups = weight.type().columns() / TernaryBlock::kWeights;
  return row < weight.type().rows() ? weight.blocks()[row * groups + group] : kZeros;
}

int64_t RowBytes(const WeightType& type, Precision precision) {
  const int64_t columns = type.columns();
  if (!type.is_ternary())
    return 2 * columns + CeilDiv(columns, kDenseChunk) * int64_t{sizeof(float)};
  return precision == Precision::kFast ? columns + int64_t{sizeof(float) + sizeof(int32_t)}
                                       : type.row_bytes();
}

}  // namespace

int64_t CpuWeight::Bytes(const WeightType& type, Precision precision) {
  return RoundUp(type.rows(), kStripWidth) * RowBytes(type, precision);
}

absl::StatusOr<std::unique_ptr<CpuWeight>> CpuWeight::Load(const HostWeight& weight,
                                                           Precision precision, ThreadPool& pool) {
  ABSL_ASSIGN_OR_RETURN(Buffer memory, AllocateHost(Bytes(weight.type(), precision)));
  std::unique_ptr<CpuWeight> loaded(new CpuWeight(weight.type(), precision, std::move(memory)));
  if (precision == Precision::kFast || loaded->is_dense()) {
    ABSL_RETURN_IF_ERROR(loaded->Quantize(weight, pool));
  } else {
    loaded->Repack(weight, pool);
  }
  return loaded;
}

void CpuWeight::Repack(const HostWeight& weight, ThreadPool& pool) {
  pool.ForEach(padded_rows() / kStripWidth, [&](int64_t strip, int /*thread*/) {
    for (int64_t group = 0; group < columns() / TernaryBlock::kWeights; ++group) {
      for (int64_t r = 0; r < kStripWidth; ++r) {
        tiles(strip)[group].SetRow(r, BlockAt(weight, strip * kStripWidth + r, group));
      }
    }
  });
}

absl::Status CpuWeight::Quantize(const HostWeight& weight, ThreadPool& pool) {
  Context context{pool, Workspace(AllocateHost)};
  ABSL_ASSIGN_OR_RETURN(const auto floats, context.NewScratch<float>(columns()));
  ABSL_ASSIGN_OR_RETURN(const auto rounded, context.NewScratch<Word>(kStripWidth * row_words()));
  pool.ForEach(padded_rows() / kStripWidth, [&](int64_t strip, int thread) {
    for (int64_t r = 0; r < kStripWidth; ++r) {
      const int64_t row = strip * kStripWidth + r;
      if (row < rows()) {
        weight.DecodeRow(row, floats[thread]);
      } else {
        std::fill_n(floats[thread], columns(), 0.0F);
      }
      if (dense_) {
        QuantizeDenseRow(row, floats[thread], rounded[thread] + r * row_words());
      } else {
        QuantizeFastRow(row, floats[thread], rounded[thread] + r * row_words());
      }
    }
    TransposeToStrip(rounded[thread], row_words(), words(strip));
  });
  return absl::OkStatus();
}

void CpuWeight::QuantizeFastRow(int64_t row, float* values, Word* out) const {
  const float step = Rotate(values, columns());
  QuantizeToInt8(values, columns(), step, 0, out);
  const auto* const rounded = reinterpret_cast<const int8_t*>(out);
  excess()[row] = kInt8Offset * std::accumulate(rounded, rounded + columns(), 0);
  steps()[row] = step / static_cast<float>(RotationBlock(columns()));
}

void CpuWeight::QuantizeDenseRow(int64_t row, const float* values, Word* out) const {
  const Split chunks{columns(), kDenseChunk};
  for (int64_t i = 0; i < chunks.parts(); ++i) {
    steps(i)[row] =
        QuantizeToInt16(values + chunks.First(i), chunks.Count(i), out + i * kChunkWords);
  }
}

}  // namespace ternd::cpu
