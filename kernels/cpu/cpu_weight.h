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

// A weight in strips of kStripWidth rows, the last one padded with zeros. Accurate weights stay
// ternary. Fast ones are rotated and rounded to 8 bits.
class CpuWeight final : public ResidentWeight {
 public:
  static int64_t Bytes(const WeightType& type, Precision precision);
  static absl::StatusOr<std::unique_ptr<CpuWeight>> Load(const HostWeight& weight,
                                                         Precision precision, ThreadPool& pool);

  // Of an accurate weight: one tile for each group of columns.
  TernaryTile* tiles(int64_t strip) const {
    return Array<TernaryTile>(0) + strip * (columns() / TernaryBlock::kWeights);
  }

  // Of a fast weight. Those by row are the arguments of DequantizeSums().
  Word* words(int64_t strip) const { return Array<Word>(strip * kStripWidth * columns()); }
  float* steps() const { return Array<float>(padded_rows() * columns()); }
  int32_t* excess() const { return reinterpret_cast<int32_t*>(steps() + padded_rows()); }

 private:
  CpuWeight(const WeightType& type, Precision precision, Buffer memory)
      : ResidentWeight(type.rows(), type.columns(), precision), memory_(std::move(memory)) {}

  template <class T>
  T* Array(int64_t offset) const {
    return reinterpret_cast<T*>(memory_.get() + offset);
  }

  int64_t padded_rows() const { return RoundUp(rows(), kStripWidth); }

  void Repack(const HostWeight& weight, ThreadPool& pool);
  absl::Status Quantize(const HostWeight& weight, ThreadPool& pool);

  Buffer memory_;
};

}  // namespace ternd::cpu
