// Between F32 vectors and rows of any type. Included once for each instruction set.
#if defined(TERND_CPU_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERND_CPU_CONVERT_INL_H
#undef TERND_CPU_CONVERT_INL_H
#else
#define TERND_CPU_CONVERT_INL_H
#endif

#include "kernels/core/types.h"
#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {

// Calls `use` with a value of the C++ type that stands for `dtype`.
template <class Use>
HWY_INLINE auto WithType(DType dtype, Use use) {
  if (dtype == DType::kF32) return use(float{});
  if (dtype == DType::kF16) return use(hwy::float16_t{});
  return use(hwy::bfloat16_t{});
}

template <class T, bool Whole>
HWY_INLINE Vector<float> LoadWide(Window<Whole> window, const T* row) {
  if constexpr (hwy::IsSame<T, float>()) {
    return window.Load(row);
  } else {
    const auto x = hn::PromoteTo(kF32, window.Load(row));
    if constexpr (hwy::IsSame<T, hwy::float16_t>() &&
                  (HWY_ARCH_X86 == 0 || HWY_TARGET > HWY_AVX2)) {
      // Without an instruction for it, Highway reads infinity and NaN as numbers from 2^16 up.
      return hn::IfThenElse(hn::Ge(hn::Abs(x), hn::Set(kF32, 0x1p16F)), hn::Or(x, hn::Inf(kF32)),
                            x);
    }
    return x;
  }
}

// Rounds to nearest even, and marks the lanes in which a finite value became infinite in F16.
template <class T, bool Whole>
HWY_INLINE void StoreNarrow(Window<Whole> window, Vector<float> x, T* row,
                            hn::Mask<Tag<float>>& overflowed) {
  if constexpr (hwy::IsSame<T, float>()) {
    window.Store(x, row);
  } else {
    window.Store(hn::DemoteTo(hn::Rebind<T, Tag<float>>(), x), row);
  }
  if constexpr (hwy::IsSame<T, hwy::float16_t>()) {
    constexpr float kRoundsToInfinity = 65520;
    const auto large = hn::Ge(hn::Abs(x), hn::Set(kF32, kRoundsToInfinity));
    overflowed = hn::Or(overflowed, hn::And(large, hn::IsFinite(x)));
  }
}

}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
