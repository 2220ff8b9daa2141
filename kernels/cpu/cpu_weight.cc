#include "kernels/cpu/cpu_weight.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/status/status_macros.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/simd/quantize.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/strips.h"
#include "kernels/ops/rotation.h"

namespace ternd::cpu {
namespace {

// The four signs in each byte of codes.
constexpr auto kSignsOfByte = [] {
  std::array<std::array<float, 4>, 256> signs{};
  for (int byte = 0; byte < 256; ++byte) {
    const TernaryBlock block{{static_cast<uint8_t>(byte)}};
    for (int j = 0; j < 4; ++j) signs[byte][j] = static_cast<float>(block.Sign(j));
  }
  return signs;
}();

// Rows past the end are zeros.
const TernaryBlock& BlockAt(const HostWeight& weight, int64_t row, int64_t group) {
  static constexpr TernaryBlock kZeros{};
  const int64_t groups = weight.type().columns() / TernaryBlock::kWeights;
  return row < weight.type().rows() ? weight.blocks()[row * groups + group] : kZeros;
}

void Decode(const TernaryBlock& block, float* to) {
  float scale = 0;
  Widen(reinterpret_cast<const std::byte*>(&block.scale_f16), DType::kF16, 1, &scale);
  for (const uint8_t byte : block.codes) {
    const std::array<float, 4> signs = kSignsOfByte[byte];
    for (const float sign : signs) *to++ = sign * scale;
  }
}

}  // namespace

int64_t CpuWeight::Bytes(const WeightType& type, Precision precision) {
  const int64_t row_bytes = precision == Precision::kFast
                                ? type.columns() + int64_t{sizeof(float) + sizeof(int32_t)}
                                : type.bytes() / type.rows();
  return RoundUp(type.rows(), kStripWidth) * row_bytes;
}

absl::StatusOr<std::unique_ptr<CpuWeight>> CpuWeight::Load(const HostWeight& weight,
                                                           Precision precision, ThreadPool& pool) {
  ABSL_ASSIGN_OR_RETURN(Buffer memory, AllocateHost(Bytes(weight.type(), precision)));
  std::unique_ptr<CpuWeight> loaded(new CpuWeight(weight.type(), precision, std::move(memory)));
  if (precision == Precision::kFast) {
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
  const int64_t row_words = columns() / ValuesPerWord(Encoding::kInt8);
  Context context{pool, Workspace(AllocateHost)};
  ABSL_ASSIGN_OR_RETURN(const auto floats, context.NewScratch<float>(columns()));
  ABSL_ASSIGN_OR_RETURN(const auto rounded, context.NewScratch<Word>(kStripWidth * row_words));
  pool.ForEach(padded_rows() / kStripWidth, [&](int64_t strip, int thread) {
    for (int64_t r = 0; r < kStripWidth; ++r) {
      const int64_t row = strip * kStripWidth + r;
      for (int64_t first = 0; first < columns(); first += TernaryBlock::kWeights) {
        Decode(BlockAt(weight, row, first / TernaryBlock::kWeights), floats[thread] + first);
      }
      const float step = Rotate(floats[thread], columns());
      Word* const out = rounded[thread] + r * row_words;
      QuantizeToInt8(floats[thread], columns(), step, 0, out);
      const auto* const values = reinterpret_cast<const int8_t*>(out);
      excess()[row] = kInt8Offset * std::accumulate(values, values + columns(), 0);
      steps()[row] = step / static_cast<float>(RotationBlock(columns()));
    }
    TransposeToStrip(rounded[thread], row_words, words(strip));
  });
  return absl::OkStatus();
}

}  // namespace ternd::cpu
