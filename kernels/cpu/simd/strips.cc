#include "kernels/cpu/simd/strips.h"

#include <algorithm>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/strips.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/vectors-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

void TransposeToStrip(const Word* rows, int64_t words, Word* strip) {
  for (int64_t row = 0; row < kStripWidth; row += kLanes) {
    for (int64_t word = 0; word < words; word += kLanes) {
      // Each perfect shuffle of the square moves one bit of the row index into the column index.
      Vector<Word> square[kLanes];
      HWY_UNROLL(16)
      for (int i = 0; i < kLanes; ++i) square[i] = hn::Load(kU32, rows + (row + i) * words + word);
      HWY_UNROLL(4)
      for (int moved = 1; moved < kLanes; moved *= 2) {
        Vector<Word> shuffled[kLanes];
        HWY_UNROLL(8)
        for (int i = 0; i < kLanes / 2; ++i) {
          shuffled[2 * i] = hn::InterleaveWholeLower(kU32, square[i], square[i + kLanes / 2]);
          shuffled[2 * i + 1] = hn::InterleaveWholeUpper(kU32, square[i], square[i + kLanes / 2]);
        }
        HWY_UNROLL(16)
        for (int i = 0; i < kLanes; ++i) square[i] = shuffled[i];
      }
      HWY_UNROLL(16)
      for (int i = 0; i < kLanes; ++i)
        hn::Store(square[i], kU32, strip + (word + i) * kStripWidth + row);
    }
  }
}

void InterleaveToStrips(Encoding encoding, const Word* rows, int64_t width, Word* first_strip,
                        int64_t strip_stride) {
  const hn::Rebind<uint16_t, Tag<Word>> halves;
  const auto* const pairs = reinterpret_cast<const uint16_t*>(rows);
  for (int64_t column = 0; column < width; column += kLanes) {
    Word* const to = first_strip + column / kStripWidth * strip_stride + column % kStripWidth;
    if (encoding == Encoding::kF32) {
      hn::Store(hn::Load(kU32, rows + column), kU32, to);
    } else {
      const auto low = hn::PromoteTo(kU32, hn::Load(halves, pairs + column));
      const auto high = hn::PromoteTo(kU32, hn::Load(halves, pairs + width + column));
      hn::Store(hn::Or(low, hn::ShiftLeft<16>(high)), kU32, to);
    }
  }
}

void FlagsToBits(const uint8_t* flags, int64_t count, Word* bits) {
  const hn::CappedTag<uint8_t, kStripWidth> bytes;
  const int64_t lanes = hn::Lanes(bytes);
  for (int64_t first = 0; first < count; first += kStripWidth) {
    Word word = 0;
    for (int64_t i = first; i < std::min(first + kStripWidth, count); i += lanes) {
      const auto set = hn::Ne(hn::LoadN(bytes, flags + i, count - i), hn::Zero(bytes));
      word |= static_cast<Word>(hn::BitsFromMask(bytes, set)) << (i - first);
    }
    bits[first / kStripWidth] = word;
  }
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(TransposeToStrip);
void TransposeToStrip(const Word* rows, int64_t words, Word* strip) {
  HWY_DYNAMIC_DISPATCH(TransposeToStrip)(rows, words, strip);
}

HWY_EXPORT(InterleaveToStrips);
void InterleaveToStrips(Encoding encoding, const Word* rows, int64_t width, Word* first_strip,
                        int64_t strip_stride) {
  HWY_DYNAMIC_DISPATCH(InterleaveToStrips)(encoding, rows, width, first_strip, strip_stride);
}

HWY_EXPORT(FlagsToBits);
void FlagsToBits(const uint8_t* flags, int64_t count, Word* bits) {
  HWY_DYNAMIC_DISPATCH(FlagsToBits)(flags, count, bits);
}

}  // namespace ternd::cpu
#endif
