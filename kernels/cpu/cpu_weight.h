#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/core/allocator.h"
#include "kernels/core/weight.h"
#include "kernels/cpu/simd/ternary.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/formats/host_weight.h"

namespace ternd::cpu {

// A weight in strips of kStripWidth rows, the last one padded with zeros. Accurate ternary
// weights stay ternary, and fast ones are rotated and rounded to 8 bits. Dense ones become 16-bit
// integers, with a step for each row and chunk.
class CpuWeight final : public ResidentWeight {
 public:
  static int64_t Bytes(const WeightType& type, Precision precision);
  static absl::StatusOr<std::unique_ptr<CpuWeight>> Load(const HostWeight& weight,
                                                         Precision precision, ThreadPool& pool);

  bool is_dense() const { return dense_; }

  // Of an accurate ternary weight: one tile for each group of columns.
  TernaryTile* tiles(int64_t strip) const {
    return Array<TernaryTile>() + strip * (columns() / TernaryBlock::kWeights);
  }

  // Of a fast or a dense weight. A fast one has only the steps of chunk 0.
  Word* words(int64_t strip) const { return Array<Word>() + strip * kStripWidth * row_words(); }
  float* steps(int64_t chunk = 0) const {
    return reinterpret_cast<float*>(words(padded_rows() / kStripWidth)) + chunk * padded_rows();
  }

  // Of a fast weight, for DequantizeSums().
  int32_t* excess() const { return reinterpret_cast<int32_t*>(steps(1)); }

 private:
  CpuWeight(const WeightType& type, Precision precision, Buffer memory)
      : ResidentWeight(type.rows(), type.columns(), precision),
        dense_(!type.is_ternary()),
        memory_(std::move(memory)) {}

  template <class T>
  T* Array() const {
    return reinterpret_cast<T*>(memory_.get());
  }

  int64_t padded_rows() const { return RoundUp(rows(), kStripWidth); }
  int64_t row_words() const {
    return columns() / ValuesPerWord(dense_ ? Encoding::kInt16 : Encoding::kInt8);
  }

  void Repack(const HostWeight& weight, ThreadPool& pool);
  absl::Status Quantize(const HostWeight& weight, ThreadPool& pool);
  void QuantizeFastRow(int64_t row, float* values, Word* out) const;
  void QuantizeDenseRow(int64_t row, const float* values, Word* out) const;

  bool dense_;
  Buffer memory_;
};

}  // namespace ternd::cpu
