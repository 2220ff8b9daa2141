#include "kernels/cpu/simd/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/ops/rotation.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/quantize.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/vectors-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

constexpr float kSmallestNormal = std::numeric_limits<float>::min();

alignas(64) constexpr auto kColumnSigns = [] {
  std::array<float, kMaxRotationBlock> signs{};
  for (int i = 0; i < kMaxRotationBlock; ++i) {
    signs[i] = (FlippedColumns(i / 32) >> (i % 32) & 1) != 0 ? -1 : 1;
  }
  return signs;
}();

// Compares bits, by which NaN is larger than any number.
float LargestMagnitude(const float* x, int64_t size) {
  auto largest = hn::Zero(kI32);
  for (int64_t i = 0; i < size; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(hn::LoadU(kF32, x + i))));
  }
  return std::bit_cast<float>(hn::ReduceMax(kI32, largest));
}

// out = round(x * factor) + offset. Out of range only where the step is not finite.
template <class Narrow>
HWY_INLINE void Round(const float* x, int64_t size, float factor, int offset, Narrow* out) {
  const hn::Rebind<Narrow, Tag<float>> narrow;
  // Adding this leaves the nearest integer in the low bits of a float.
  const auto shifter = hn::Set(kF32, 0x1.8p23F + static_cast<float>(offset));
  for (int64_t i = 0; i < size; i += kLanes) {
    const auto shifted = hn::MulAdd(hn::LoadU(kF32, x + i), hn::Set(kF32, factor), shifter);
    hn::StoreU(hn::TruncateTo(narrow, hn::BitCast(kU32, shifted)), narrow, out + i);
  }
}

float QuantizeToInt16(const float* x, int64_t size, Word* out) {
  // Dividing by the largest value first keeps the squares in range.
  const float largest = std::max(LargestMagnitude(x, size), kSmallestNormal);
  const auto inverse = hn::Set(kF32, 1 / largest);
  auto squares = hn::Zero(kF32);
  for (int64_t i = 0; i < size; i += kLanes) {
    const auto unit = hn::Mul(hn::LoadU(kF32, x + i), inverse);
    squares = hn::MulAdd(unit, unit, squares);
  }
  const float step = largest * std::max(std::sqrt(hn::ReduceSum(kF32, squares)) / kInt16Norm,
                                        1.0F / std::numeric_limits<int16_t>::max());
  const float normal_step = std::max(step, kSmallestNormal);
  Round(x, size, 1 / normal_step, 0, reinterpret_cast<uint16_t*>(out));
  return normal_step;
}

HWY_INLINE void Butterfly(Vector<float>& low, Vector<float>& high) {
  const auto sum = hn::Add(low, high);
  high = hn::Sub(low, high);
  low = sum;
}

// The butterflies between the lanes of one vector.
HWY_INLINE Vector<float> RotateLanes(Vector<float> x) {
  const auto lane = hn::Iota(kI32, 0);
  HWY_UNROLL(4)
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const auto bit = hn::Set(kI32, distance);
    const auto partner = hn::TableLookupLanes(x, hn::IndicesFromVec(kF32, hn::Xor(lane, bit)));
    const auto is_high = hn::RebindMask(kF32, hn::TestBit(lane, bit));
    x = hn::MulAdd(x, hn::IfThenElse(is_high, hn::Set(kF32, -1), hn::Set(kF32, 1)), partner);
  }
  return x;
}

void RotateBlock(float* x, int64_t size, const float* signs) {
  // The first stages run in registers.
  constexpr int kVectors = 8;
  for (int64_t first = 0; first < size; first += kVectors * kLanes) {
    Vector<float> v[kVectors];
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i) {
      const int64_t at = first + i * kLanes;
      v[i] = RotateLanes(hn::Mul(hn::LoadU(kF32, x + at), hn::Load(kF32, signs + at)));
    }
    HWY_UNROLL(3)
    for (int distance = 1; distance < kVectors; distance *= 2) {
      HWY_UNROLL(8)
      for (int i = 0; i < kVectors; ++i) {
        if ((i & distance) == 0) Butterfly(v[i], v[i | distance]);
      }
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i) hn::StoreU(v[i], kF32, x + first + i * kLanes);
  }
  for (int64_t distance = kVectors * kLanes; distance < size; distance *= 2) {
    for (int64_t first = 0; first < size; first += 2 * distance) {
      for (float* at = x + first; at < x + first + distance; at += kLanes) {
        auto low = hn::LoadU(kF32, at);
        auto high = hn::LoadU(kF32, at + distance);
        Butterfly(low, high);
        hn::StoreU(low, kF32, at);
        hn::StoreU(high, kF32, at + distance);
      }
    }
  }
}

float Rotate(float* row, int64_t size) {
  const int block = RotationBlock(size);
  for (int64_t first = 0; first < size; first += block) {
    RotateBlock(row + first, block, &kColumnSigns[first % kMaxRotationBlock]);
  }
  return LargestMagnitude(row, size) / kLargestInt8;
}

void QuantizeToInt8(const float* x, int64_t size, float step, int offset, Word* out) {
  Round(x, size, 1 / std::max(step, kSmallestNormal), offset, reinterpret_cast<uint8_t*>(out));
}

void DequantizeSums(float* sums, int64_t size, const int32_t* excess, const float* column_steps,
                    float row_step) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const auto sum =
        hn::Sub(hn::BitCast(kI32, hn::Load(kF32, sums + i)), hn::LoadU(kI32, excess + i));
    const auto scaled = hn::Mul(hn::ConvertTo(kF32, sum), hn::LoadU(kF32, column_steps + i));
    hn::Store(hn::Mul(scaled, hn::Set(kF32, row_step)), kF32, sums + i);
  }
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(QuantizeToInt16);
float QuantizeToInt16(const float* x, int64_t size, Word* out) {
  return HWY_DYNAMIC_DISPATCH(QuantizeToInt16)(x, size, out);
}

HWY_EXPORT(Rotate);
float Rotate(float* row, int64_t size) { return HWY_DYNAMIC_DISPATCH(Rotate)(row, size); }

HWY_EXPORT(QuantizeToInt8);
void QuantizeToInt8(const float* x, int64_t size, float step, int offset, Word* out) {
  HWY_DYNAMIC_DISPATCH(QuantizeToInt8)(x, size, step, offset, out);
}

HWY_EXPORT(DequantizeSums);
void DequantizeSums(float* sums, int64_t size, const int32_t* excess, const float* column_steps,
                    float row_step) {
  HWY_DYNAMIC_DISPATCH(DequantizeSums)(sums, size, excess, column_steps, row_step);
}

}  // namespace ternd::cpu
#endif
