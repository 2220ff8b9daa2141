// The exponential of softmax and SiLU. Included once for each instruction set.
#if defined(TERND_CPU_EXP2_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERND_CPU_EXP2_INL_H
#undef TERND_CPU_EXP2_INL_H
#else
#define TERND_CPU_EXP2_INL_H
#endif

#include <numbers>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {

// 2^x to 3 parts in a million, for x up to 127, in half the instructions of Highway's own. It is
// zero below 2^-100, which keeps slow subnormals out of later products.
HWY_INLINE Vector<float> Exp2(Vector<float> x) {
  // Adding this leaves the nearest integer, with the exponent's bias, in the low bits.
  const auto shifter = hn::Set(kF32, 0x1.8p23F + 127);
  const auto shifted = hn::Add(x, shifter);
  const auto whole = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted)));
  const auto rest = hn::Sub(x, hn::Sub(shifted, shifter));
  // The polynomial of least relative error on [-1/2, 1/2] among those that give 1 at 0.
  auto power = hn::MulAdd(rest, hn::Set(kF32, 0.0095828733F), hn::Set(kF32, 0.055906481F));
  power = hn::MulAdd(rest, power, hn::Set(kF32, 0.24024099F));
  power = hn::MulAdd(rest, power, hn::Set(kF32, 0.69312419F));  // NOLINT(*-use-std-numbers)
  power = hn::MulAdd(rest, power, hn::Set(kF32, 1));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kF32, -100)), hn::Mul(power, whole));
}

// x / (1 + e^-x). It is zero far below 0, down to minus infinity.
HWY_INLINE Vector<float> Silu(Vector<float> x) {
  const auto exponent = hn::Mul(x, hn::Set(kF32, -std::numbers::log2e_v<float>));
  const auto quotient = hn::Div(x, hn::Add(hn::Set(kF32, 1), Exp2(exponent)));
  return hn::IfThenZeroElse(hn::Gt(exponent, hn::Set(kF32, 100)), quotient);
}

}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
