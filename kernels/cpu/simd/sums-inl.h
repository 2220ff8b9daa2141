// The sums that a vector kernel keeps in registers. Included once for each instruction set.
#if defined(TERND_CPU_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERND_CPU_SUMS_INL_H
#undef TERND_CPU_SUMS_INL_H
#else
#define TERND_CPU_SUMS_INL_H
#endif

#include <type_traits>

#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/vectors-inl.h"

// GCC's partial redundancy elimination keeps each integer sum in two registers, and then spills.
#if HWY_COMPILER_GCC_ACTUAL
#pragma GCC optimize("no-tree-pre")
#endif

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {

// Two vectors of sums for each row take half of the registers, and hide the instructions' latency.
inline constexpr int kKernelRows = HWY_REGISTERS / 4;
inline constexpr int64_t kKernelWidth = 2 * kLanes;

// `Rows` by kKernelWidth entries of a Product's C.
template <Encoding Kind, int Rows>
class Sums {
 public:
  HWY_INLINE Sums() {
    HWY_UNROLL(8)
    for (int r = 0; r < Rows; ++r) left_[r] = right_[r] = hn::Zero(Tag<Sum>());
  }

  // Adds the products of one word from each row of A with two vectors of B.
  HWY_INLINE void Add(const Word* a, int64_t a_stride, Vector<Word> left, Vector<Word> right) {
    HWY_UNROLL(8)
    for (int r = 0; r < Rows; ++r) {
      const Vector<Word> word = hn::Set(kU32, a[r * a_stride]);
      left_[r] = Dot(word, left, left_[r]);
      right_[r] = Dot(word, right, right_[r]);
    }
  }

  HWY_INLINE void Write(const Product& product, int64_t row, int64_t column) const {
    const Product local = product;  // The stores below could alias the original.
    HWY_UNROLL(8)
    for (int r = 0; r < Rows; ++r) {
      Write(left_[r], local, row + r, column);
      Write(right_[r], local, row + r, column + kLanes);
    }
  }

 private:
  using Sum = std::conditional_t<Kind == Encoding::kF32 || Kind == Encoding::kBf16, float, int32_t>;

  static HWY_INLINE Vector<Sum> Dot(Vector<Word> a, Vector<Word> b, Vector<Sum> sum) {
    if constexpr (Kind == Encoding::kF32) {
      return hn::MulAdd(hn::BitCast(kF32, a), hn::BitCast(kF32, b), sum);
    } else if constexpr (Kind == Encoding::kInt8) {
      return hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(Tag<uint8_t>(), a),
                                        hn::BitCast(Tag<int8_t>(), b), sum);
    } else {
      const Tag<std::conditional_t<Kind == Encoding::kBf16, hwy::bfloat16_t, int16_t>> pairs;
      const auto x = hn::BitCast(pairs, a);
      const auto y = hn::BitCast(pairs, b);
      if constexpr ((Kind == Encoding::kBf16 ? HWY_NATIVE_DOT_BF16 : HWY_ARCH_X86) != 0) {
        // Where pairs are summed by one instruction, Highway leaves the second sum alone.
        Vector<Sum> unused = sum;
        return hn::ReorderWidenMulAccumulate(Tag<Sum>(), x, y, sum, unused);
      } else {
        return hn::Add(sum, hn::WidenMulPairwiseAdd(Tag<Sum>(), x, y));
      }
    }
  }

  static HWY_INLINE void Write(Vector<Sum> sum, const Product& product, int64_t row,
                               int64_t column) {
    float* const c = product.c + row * product.c_stride + column;
    const Vector<float> old = product.accumulate ? hn::Load(kF32, c) : hn::Zero(kF32);
    if constexpr (Kind == Encoding::kInt16) {
      const auto scaled =
          hn::Mul(hn::ConvertTo(kF32, sum), hn::LoadU(kF32, product.column_steps + column));
      hn::Store(hn::MulAdd(scaled, hn::Set(kF32, product.row_steps[row]), old), kF32, c);
    } else {
      hn::Store(hn::BitCast(kF32, hn::Add(sum, hn::BitCast(Tag<Sum>(), old))), kF32, c);
    }
  }

  Vector<Sum> left_[Rows], right_[Rows];
};

}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
