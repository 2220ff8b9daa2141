// What the kernels of a convolution share. Included once for each instruction set.
#if defined(TERND_CPU_PIXELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERND_CPU_PIXELS_INL_H
#undef TERND_CPU_PIXELS_INL_H
#else
#define TERND_CPU_PIXELS_INL_H
#endif

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/exp2-inl.h"
#include "kernels/cpu/simd/pixels.h"

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {

template <bool Whole>
HWY_INLINE Vector<float> Activated(const Activation& activation, Window<Whole> window,
                                   Vector<float> x) {
  x = hn::MulAdd(x, window.Load(activation.scale), window.Load(activation.shift));
  return activation.silu ? Silu(x) : x;
}

}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
