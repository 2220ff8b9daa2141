#include "kernels/cpu/simd/ternary.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/simd/prefetcher.h"
#include "kernels/cpu/simd/quantize.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/ternary.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/sums-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

using Tiles = absl::Span<const TernaryTile>;

// The processor's own prefetching stops at each page. This reaches a strip's next chunk.
constexpr int64_t kPrefetchBytes = 4 * sizeof(TernaryTile);

HWY_INLINE Vector<float> Scales(const TernaryTile& tile, int64_t row) {
  const hn::Rebind<hwy::float16_t, Tag<float>> halves;
  return hn::PromoteTo(
      kF32, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(tile.scales_f16 + row)));
}

HWY_INLINE Vector<int16_t> InBothHalves(Vector<Word> low) {
  return hn::BitCast(kI16, hn::Or(low, hn::ShiftLeft<16>(low)));
}

// The two ways to expand the kLanes rows from `row`. Each gives a tile's scales in its own
// encoding, and then a word of weights from those and from the codes.
class Bf16Rows {
 public:
  explicit Bf16Rows(int64_t row) : row_(row) {}

  HWY_INLINE Vector<int16_t> Encode(const TernaryTile& tile) const {
    const hn::Rebind<hwy::bfloat16_t, Tag<float>> narrow;
    const hn::RebindToUnsigned<decltype(narrow)> bits;
    return InBothHalves(
        hn::PromoteTo(kU32, hn::BitCast(bits, hn::DemoteTo(narrow, Scales(tile, row_)))));
  }

  template <int Pair>
  static HWY_INLINE Vector<Word> Weights(Vector<int16_t> codes, Vector<int16_t> scales) {
    const auto sign = hn::And(hn::ShiftLeft<14 - 2 * Pair>(codes), hn::SignBit(kI16));
    const auto nonzero = hn::TestBit(codes, hn::Set(kI16, 1 << (2 * Pair)));
    return hn::BitCast(kU32, hn::IfThenElseZero(nonzero, hn::Xor(scales, sign)));
  }

 private:
  int64_t row_;
};

class Int16Rows {
 public:
  HWY_INLINE Int16Rows(Tiles tiles, int64_t row, float* steps) : row_(row) {
    // Starts far below any scale's square, so that a row of zeros needs no special case.
    auto squares = hn::Set(kF32, 0x1p-80F);
    for (const TernaryTile& tile : tiles) {
      squares = hn::MulAdd(Scales(tile, row), Scales(tile, row), squares);
    }
    const auto norm = hn::Sqrt(hn::Mul(squares, hn::Set(kF32, TernaryBlock::kWeights)));
    hn::StoreU(hn::Mul(norm, hn::Set(kF32, 1 / kInt16Norm)), kF32, steps + row);
    per_step_ = hn::Div(hn::Set(kF32, kInt16Norm), norm);
  }

  HWY_INLINE Vector<int16_t> Encode(const TernaryTile& tile) const {
    const auto scales = hn::NearestInt(hn::Mul(Scales(tile, row_), per_step_));
    return InBothHalves(hn::And(hn::BitCast(kU32, scales), hn::Set(kU32, 0xffff)));
  }

  template <int Pair>
  static HWY_INLINE Vector<Word> Weights(Vector<int16_t> codes, Vector<int16_t> scales) {
    const auto signs = hn::ShiftRight<14>(hn::ShiftLeft<14 - 2 * Pair>(codes));
    return hn::BitCast(kU32, hn::Mul(signs, scales));
  }

 private:
  int64_t row_;
  Vector<float> per_step_;
};

// Calls `use` with each word, in order, of the kKernelWidth rows from `row`: two vectors.
template <class Rows, class Use>
HWY_INLINE void ForEachWord(Tiles tiles, int64_t row, const Rows& left, const Rows& right,
                            Use use) {
  for (const TernaryTile& tile : tiles) {
    const auto left_scales = left.Encode(tile);
    const auto right_scales = right.Encode(tile);
    HWY_UNROLL(1)
    for (const auto& codes : tile.codes) {
      PrefetchRow(reinterpret_cast<const std::byte*>(codes) + kPrefetchBytes, sizeof(codes));
      const auto left_codes = hn::BitCast(kI16, hn::Load(kU32, &codes[row]));
      const auto right_codes = hn::BitCast(kI16, hn::Load(kU32, &codes[row + kLanes]));
      [&]<int... Pair>(std::integer_sequence<int, Pair...>) HWY_ATTR {
        (use(Rows::template Weights<Pair>(left_codes, left_scales),
             Rows::template Weights<Pair>(right_codes, right_scales)),
         ...);
      }(std::make_integer_sequence<int, TernaryTile::kPairsPerCode>());
    }
  }
}

// Writes one word of kKernelWidth rows, and moves on to the next.
HWY_INLINE void Append(Vector<Word> left, Vector<Word> right, Word*& to) {
  hn::Store(left, kU32, to);
  hn::Store(right, kU32, to + kLanes);
  to += kStripWidth;
}

HWY_FLATTEN void ExpandToBf16(Tiles tiles, Word* strip) {
  for (int64_t row = 0; row < kStripWidth; row += kKernelWidth) {
    Word* to = strip + row;
    ForEachWord(tiles, row, Bf16Rows(row), Bf16Rows(row + kLanes),
                [&](Vector<Word> left, Vector<Word> right) HWY_ATTR { Append(left, right, to); });
  }
}

// The first `Rows` of C, whose columns are the weight's rows.
template <int Rows, bool WriteStrip = false>
HWY_FLATTEN void Int16Kernel(Tiles tiles, Word* strip, float* steps, const Product& product) {
  const int64_t a_stride = product.a_stride;
  for (int64_t column = 0; column < kStripWidth; column += kKernelWidth) {
    const Word* a = product.a;
    Word* to = strip + column;
    Sums<Encoding::kInt16, Rows> sums;
    ForEachWord(tiles, column, Int16Rows(tiles, column, steps),
                Int16Rows(tiles, column + kLanes, steps),
                [&](Vector<Word> left, Vector<Word> right) HWY_ATTR {
                  if constexpr (WriteStrip) Append(left, right, to);
                  sums.Add(a++, a_stride, left, right);
                });
    sums.Write(product, 0, column);
  }
}

auto Int16KernelFor(int64_t rows) {
  if (rows == 1) return &Int16Kernel<1>;
  if (rows == 2) return &Int16Kernel<2>;
  if (rows <= 4) return &Int16Kernel<4>;
  if (rows <= kKernelRows) return &Int16Kernel<kKernelRows>;
  return &Int16Kernel<kKernelRows, true>;
}

int64_t ExpandToInt16AndMultiply(Tiles tiles, Word* strip, float* steps, Product product) {
  product.column_steps = steps;
  Int16KernelFor(product.rows)(tiles, strip, steps, product);
  return std::min<int64_t>(product.rows, kKernelRows);
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

void TernaryTile::SetRow(int64_t row, const TernaryBlock& block) {
  constexpr Word kLowBits = 0x55555555;
  Word any = 0;
  for (size_t i = 0; i < std::size(codes); ++i) {
    Word word = 0;
    std::memcpy(&word, &block.codes[i * sizeof(Word)], sizeof(Word));
    const Word nonzero = ~word & kLowBits;
    word = nonzero | (~word & nonzero << 1);
    // Three exchanges gather the even columns in the low half.
    for (const auto& [mask, distance] :
         {std::pair<Word, int>{0x0c0c0c0c, 2}, {0x00f000f0, 4}, {0x0000ff00, 8}}) {
      const Word difference = (word ^ word >> distance) & mask;
      word ^= difference | difference << distance;
    }
    codes[i][row] = word;
    any |= word;
  }
  // A scale that multiplies nothing must not coarsen the step of its neighbours.
  scales_f16[row] = any == 0 ? 0 : block.scale_f16;
}

HWY_EXPORT(ExpandToBf16);
void ExpandToBf16(absl::Span<const TernaryTile> tiles, Word* strip) {
  HWY_DYNAMIC_DISPATCH(ExpandToBf16)(tiles, strip);
}

HWY_EXPORT(ExpandToInt16AndMultiply);
int64_t ExpandToInt16AndMultiply(absl::Span<const TernaryTile> tiles, Word* strip, float* steps,
                                 Product product) {
  return HWY_DYNAMIC_DISPATCH(ExpandToInt16AndMultiply)(tiles, strip, steps, product);
}

}  // namespace ternd::cpu
#endif
