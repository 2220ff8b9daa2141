#include "kernels/cpu/simd/winograd.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cpu/simd/quantize.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/winograd.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/pixels-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

using V = Vector<float>;

// On each axis the points are 0, a, -a, b, -b and infinity, with a b = 1. These magnify rounding
// errors less than half as much as the usual 1 and 2.
constexpr float kA = 2.0F / 3;
constexpr float kB = 1.5F;

// Beyond these, squares and products of steps would leave the range of F32.
constexpr float kLeastValue = 1e-12F;
constexpr float kMostValue = 1e12F;

// factor * x + y.
HWY_INLINE V Axpy(float factor, V x, V y) { return hn::MulAdd(hn::Set(kF32, factor), x, y); }
HWY_INLINE V Times(float factor, V x) { return hn::Mul(hn::Set(kF32, factor), x); }

// Each of the next three transforms one axis. It reads in(i), and hands out(i, value) its results.

// For each point, the inputs weighted by the coefficients of the polynomial that is zero at all
// the others.
template <class In, class Out>
HWY_INLINE void InputsToPoints(In in, Out out) {
  const V d[] = {in(0), in(1), in(2), in(3), in(4), in(5)};
  auto pair = [&](int first, float point, float other) HWY_ATTR {
    const V even = Axpy(-other * other, d[2], d[4]);
    const V odd = Axpy(-other * other, d[1], d[3]);
    out(first, Axpy(point, odd, even));
    out(first + 1, Axpy(-point, odd, even));
  };
  out(0, Axpy(-kA * kA - kB * kB, d[2], hn::Add(d[0], d[4])));
  pair(1, kA, kB);
  pair(3, kB, kA);
  out(5, Axpy(-kA * kA - kB * kB, d[3], hn::Add(d[1], d[5])));
}

// The taps as a polynomial at each point, divided by the value there of the one above.
template <class In, class Out>
HWY_INLINE void TapsToPoints(In in, Out out) {
  const V g[] = {in(0), in(1), in(2)};
  auto pair = [&](int first, float point, float other) HWY_ATTR {
    const float divisor = 2 * point * point * (point * point - other * other);
    const V even = Times(1 / divisor, Axpy(point * point, g[2], g[0]));
    out(first, Axpy(point / divisor, g[1], even));
    out(first + 1, Axpy(-point / divisor, g[1], even));
  };
  out(0, g[0]);
  pair(1, kA, kB);
  pair(3, kB, kA);
  out(5, g[2]);
}

// Output i weighs each point's sum by the point to the power i.
template <class In, class Out>
HWY_INLINE void PointsToOutputs(In in, Out out) {
  const V m[] = {in(0), in(1), in(2), in(3), in(4), in(5)};
  const V even_a = hn::Add(m[1], m[2]), odd_a = hn::Sub(m[1], m[2]);
  const V even_b = hn::Add(m[3], m[4]), odd_b = hn::Sub(m[3], m[4]);
  out(0, hn::Add(m[0], hn::Add(even_a, even_b)));
  out(1, Axpy(kA, odd_a, Times(kB, odd_b)));
  out(2, Axpy(kA * kA, even_a, Times(kB * kB, even_b)));
  out(3, Axpy(kA * kA * kA, odd_a, Axpy(kB * kB * kB, odd_b, m[5])));
}

// Rows of floats in the scratch memory: one for each point, and then the columns that are carried.
struct Rows {
  Rows(float* scratch, int64_t channels)
      : data(scratch), channels(channels), size(2 * PointWords(channels)) {}

  // The extra cache line spreads the rows over the sets of the cache.
  float* operator[](int row) const { return data + row * (size + kLineWords); }

  float* data;
  int64_t channels, size;
};

// QuantizeToInt16() for all the points at once, so that their reductions and roots overlap. The
// order of a point's values is the instruction set's own, but the same for both operands.
bool Encode(const Rows rows, const Points points) {
  constexpr int kPadded = RoundUp(kPoints, kLanes);
  HWY_ALIGN float squares[kPadded] = {};
  HWY_ALIGN float largest[kPadded] = {};
  for (int point = 0; point < kPoints; ++point) {
    float* const row = rows[point];
    for (int64_t i = rows.channels; i < rows.size; i += kLanes)
      hn::Store(hn::Zero(kF32), kF32, row + i);
    V sum = hn::Zero(kF32);
    V most = hn::Zero(kF32);
    for (int64_t i = 0; i < rows.size; i += 2 * kLanes) {
      const V x = hn::Load(kF32, row + i), y = hn::Load(kF32, row + i + kLanes);
      sum = hn::Add(sum, hn::MulAdd(x, x, hn::Mul(y, y)));
      most = hn::Max(most, hn::Max(hn::Abs(x), hn::Abs(y)));
    }
    squares[point] = hn::ReduceSum(kF32, sum);
    largest[point] = hn::ReduceMax(kF32, most);
  }

  HWY_ALIGN float steps[kPadded];
  HWY_ALIGN float factors[kPadded];
  V most = hn::Zero(kF32);
  bool in_range = true;
  for (int i = 0; i < kPadded; i += kLanes) {
    const V norm = hn::Sqrt(hn::Load(kF32, squares + i));
    const V bound = hn::Max(hn::Load(kF32, largest + i), hn::Set(kF32, kLeastValue));
    const V by_norm = Times(1 / kInt16Norm, norm);
    const V by_bound = Times(1.0F / std::numeric_limits<int16_t>::max(), bound);
    const V step = hn::IfThenElse(hn::Lt(by_norm, by_bound), by_bound, by_norm);  // Keeps a NaN.
    hn::Store(step, kF32, steps + i);
    hn::Store(hn::Div(hn::Set(kF32, 1), step), kF32, factors + i);
    in_range &= hn::AllTrue(kF32, hn::Lt(norm, hn::Set(kF32, kMostValue)));
    most = hn::Max(most, hn::Load(kF32, largest + i));
  }

  for (int point = 0; point < kPoints; ++point) {
    const float* const row = rows[point];
    auto* const to = reinterpret_cast<int16_t*>(points.words + point * points.word_stride);
    const V factor = hn::Set(kF32, factors[point]);
    // Adding this leaves the nearest integer in the low bits of a float.
    const V shifter = hn::Set(kF32, 0x1.8p23F);
    auto rounded = [&](int64_t i) HWY_ATTR {
      return hn::BitCast(kI16, hn::MulAdd(hn::Load(kF32, row + i), factor, shifter));
    };
    for (int64_t i = 0; i < rows.size; i += 2 * kLanes) {
      hn::Store(hn::InterleaveEven(kI16, rounded(i), rounded(i + kLanes)), kI16, to + i);
    }
    points.steps[point * points.step_stride] = steps[point];
  }
  const float overall = hn::ReduceMax(kF32, most);
  return in_range && (overall == 0 || overall >= kLeastValue);
}

bool TransformKernel(const float* taps, int64_t channels, float* scratch, const Points& points) {
  const Rows rows(scratch, channels);
  for (int64_t i = 0; i < channels; i += kLanes) {
    V columns[3][kSeenSide];
    for (int x = 0; x < 3; ++x) {
      TapsToPoints([&](int y)
                       HWY_ATTR { return hn::LoadU(kF32, taps + (3 * y + x) * channels + i); },
                   [&](int y, V value) HWY_ATTR { columns[x][y] = value; });
    }
    for (int y = 0; y < kSeenSide; ++y) {
      TapsToPoints([&](int x) HWY_ATTR { return columns[x][y]; },
                   [&](int x, V value)
                       HWY_ATTR { hn::Store(value, kF32, rows[y * kSeenSide + x] + i); });
    }
  }
  return Encode(rows, points);
}

template <class T>
HWY_NOINLINE void TransformTileOf(const SeenRows& seen, int64_t first, bool continues,
                                  const Rows rows) {
  constexpr int kShared = kSeenSide - kTileSide;
  const T* pixels[kSeenSide][kSeenSide];  // By column, then row. Null in the padding.
  for (int x = 0; x < kSeenSide; ++x) {
    const int64_t column = first + x;
    const int64_t at = (seen.doubled ? column / 2 : column) * seen.channels;
    for (int y = 0; y < kSeenSide; ++y) {
      const bool inside = seen.rows[y] != nullptr && column >= 0 && column < seen.width;
      pixels[x][y] = inside ? reinterpret_cast<const T*>(seen.rows[y]) + at : nullptr;
    }
  }
  const Activation activation = seen.activation;
  const int64_t ahead = kTileSide * rows.channels;

  for (int64_t i = 0; i < rows.channels; i += kLanes) {
    const Window<true> window{i, kLanes};
    auto carried = [&](int x, int y) { return rows[kPoints + x * kSeenSide + y] + i; };
    V columns[kSeenSide][kSeenSide];
    for (int x = continues ? kShared : 0; x < kSeenSide; ++x) {
      auto load = [&](int y) HWY_ATTR {
        if (pixels[x][y] == nullptr) return hn::Zero(kF32);
        __builtin_prefetch(pixels[x][y] + i + ahead);
        const V value = LoadWide(window, pixels[x][y]);
        return activation.scale == nullptr ? value : Activated(activation, window, value);
      };
      InputsToPoints(load, [&](int y, V value) HWY_ATTR { columns[x][y] = value; });
    }
    for (int y = 0; y < kSeenSide; ++y) {
      InputsToPoints(
          [&](int x) HWY_ATTR {
            return continues && x < kShared ? hn::Load(kF32, carried(x, y)) : columns[x][y];
          },
          [&](int x, V value) HWY_ATTR { hn::Store(value, kF32, rows[y * kSeenSide + x] + i); });
      for (int x = 0; x < kShared; ++x) hn::Store(columns[kTileSide + x][y], kF32, carried(x, y));
    }
  }
}

bool TransformTile(const SeenRows& seen, int64_t first, bool continues, float* scratch,
                   const Points& points) {
  const Rows rows(scratch, seen.channels);
  WithType(seen.dtype,
           [&]<class T>(T) HWY_ATTR { TransformTileOf<T>(seen, first, continues, rows); });
  return Encode(rows, points);
}

void TransformSums(const float* sums, int64_t outputs, float* pixels) {
  for (int64_t i = 0; i < outputs; i += kLanes) {
    V columns[kSeenSide][kTileSide];
    HWY_UNROLL(6)
    for (int x = 0; x < kSeenSide; ++x) {
      PointsToOutputs(
          [&](int y) HWY_ATTR { return hn::Load(kF32, sums + (y * kSeenSide + x) * outputs + i); },
          [&](int y, V value) HWY_ATTR { columns[x][y] = value; });
    }
    HWY_UNROLL(4)
    for (int y = 0; y < kTileSide; ++y) {
      PointsToOutputs([&](int x) HWY_ATTR { return columns[x][y]; },
                      [&](int x, V value) HWY_ATTR {
                        hn::Store(value, kF32, pixels + (y * kTileSide + x) * outputs + i);
                      });
    }
  }
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(TransformKernel);
bool TransformKernel(const float* taps, int64_t channels, float* scratch, const Points& points) {
  return HWY_DYNAMIC_DISPATCH(TransformKernel)(taps, channels, scratch, points);
}

HWY_EXPORT(TransformTile);
bool TransformTile(const SeenRows& seen, int64_t first, bool continues, float* scratch,
                   const Points& points) {
  return HWY_DYNAMIC_DISPATCH(TransformTile)(seen, first, continues, scratch, points);
}

HWY_EXPORT(TransformSums);
void TransformSums(const float* sums, int64_t outputs, float* pixels) {
  HWY_DYNAMIC_DISPATCH(TransformSums)(sums, outputs, pixels);
}

}  // namespace ternd::cpu
#endif
