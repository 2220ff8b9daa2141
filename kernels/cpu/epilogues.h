#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/steps.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/split.h"

// How each epilogue cuts a projection's columns into bands, and finishes one token of a band.
namespace ternd::cpu {

// Columns of x W^T that an epilogue needs side by side.
struct Band {
  int64_t first, count;
  // If not zero, as many columns again, from this one, follow. Both runs are then whole strips.
  int64_t second = 0;
  Matrix out;  // The columns that the band's results go to.
};

// For epilogues that treat each column of `out` alone.
class PlainBands {
 public:
  PlainBands(const Matrix& out, int64_t band_width) : out_(out), split_{out.columns, band_width} {}

  int64_t bands() const { return split_.parts(); }

  Band BandAt(int64_t index) const {
    const int64_t first = split_.First(index);
    return {first, split_.Count(index), 0, out_.Columns(first, split_.Count(index))};
  }

 private:
  Matrix out_;
  Split split_;
};

template <class Epilogue>
class Finisher;

template <>
class Finisher<StoreEpilogue> : public PlainBands {
 public:
  Finisher(const StoreEpilogue& epilogue, int64_t band_width)
      : PlainBands(epilogue.out, band_width) {}

  static void Finish(Context& context, const Band& band, int64_t token, float* p) {
    context.Store(p, band.count, band.out.dtype, band.out.At(token));
  }
};

template <>
class Finisher<GatedResidualEpilogue> : public PlainBands {
 public:
  Finisher(const GatedResidualEpilogue& epilogue, int64_t band_width)
      : PlainBands(epilogue.stream, band_width), gate_(epilogue.gate) {}

  void Finish(Context& /*context*/, const Band& band, int64_t token, float* p) const {
    AddGated(p, gate_ + band.first, band.count, reinterpret_cast<float*>(band.out.At(token)));
  }

 private:
  const float* gate_;
};

// First come bands of whole heads, then bands that are half gate and half value. Either is wider
// than `band_width` if it has to be.
template <>
class Finisher<QkvMlpEpilogue> {
 public:
  Finisher(const QkvMlpEpilogue& epilogue, int64_t band_width)
      : epilogue_(epilogue),
        heads_{epilogue.qkv.columns,
               std::max<int64_t>(band_width / epilogue.qk.head_dim, 1) * epilogue.qk.head_dim},
        mlp_{epilogue.mlp.columns, RoundUp(band_width / 2, kStripWidth)} {}

  int64_t bands() const { return heads_.parts() + mlp_.parts(); }

  Band BandAt(int64_t index) const {
    if (index < heads_.parts()) return PlainBands(epilogue_.qkv, heads_.part).BandAt(index);
    Band band = PlainBands(epilogue_.mlp, mlp_.part).BandAt(index - heads_.parts());
    band.first += heads_.size;
    band.second = band.first + mlp_.size;
    return band;
  }

  void Finish(Context& context, const Band& band, int64_t token, float* p) const {
    if (band.second != 0) {
      SwiGlu(p, p + band.count, band.count);
    } else {
      const QkNormRope& qk = epilogue_.qk;
      const int64_t width = heads_.size / 3;
      for (int64_t at = 0; at < band.count && band.first + at < 2 * width; at += qk.head_dim) {
        NormRope(qk, band.first + at < width ? qk.norm_q : qk.norm_k, token, p + at);
      }
    }
    context.Store(p, band.count, band.out.dtype, band.out.At(token));
  }

 private:
  QkvMlpEpilogue epilogue_;
  Split heads_, mlp_;
};

}  // namespace ternd::cpu
