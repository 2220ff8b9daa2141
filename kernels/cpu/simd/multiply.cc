#include "kernels/cpu/simd/multiply.h"

#include <algorithm>

#include "kernels/cpu/simd/amx.h"
#include "kernels/cpu/simd/prefetcher.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/multiply.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/sums-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

template <Encoding Kind, int Rows>
HWY_INLINE void MultiplyKernel(const Product& product, int64_t row, int64_t column) {
  const int64_t a_stride = product.a_stride;
  const Word* a = product.a + row * a_stride;
  const Word* b = product.strips[column / kStripWidth] + column % kStripWidth;
  Sums<Kind, Rows> sums;
  for (const Word* const end = a + product.words; a != end; ++a, b += kStripWidth) {
    sums.Add(a, a_stride, hn::Load(kU32, b), hn::Load(kU32, b + kLanes));
  }
  sums.Write(product, row, column);
}

template <Encoding Kind>
HWY_INLINE void MultiplyStrip(const Product& product, int64_t row, int64_t strip) {
  Lookahead(product, row, kKernelRows, strip, 1).Advance();
  const int64_t end = std::min((strip + 1) * kStripWidth, product.wanted_columns);
  for (int64_t column = strip * kStripWidth; column < end; column += kKernelWidth) {
    if (product.rows - row > kKernelRows / 2) {
      MultiplyKernel<Kind, kKernelRows>(product, row, column);
    } else {
      MultiplyKernel<Kind, kKernelRows / 2>(product, row, column);
    }
  }
}

// A few rows of A stay in the L1 cache while B passes by from L2. Attention's B may not fit L2 in
// F32, but its A is short, so there all of A meets one strip at a time.
template <Encoding Kind>
HWY_NOINLINE void MultiplyVectors(const Product& product) {
  const bool at_once = Kind == Encoding::kF32 && product.rows <= kRowMultiple;
  const int64_t height = at_once ? kRowMultiple : kKernelRows;
  for (int64_t band = 0; band < product.rows; band += height) {
    for (int64_t strip = 0; strip < std::ssize(product.strips); ++strip) {
      for (int64_t row = band; row < std::min(band + height, product.rows); row += kKernelRows) {
        MultiplyStrip<Kind>(product, row, strip);
      }
    }
  }
}

DotProducts NativeDotProducts() {
  const Amx amx = HWY_TARGET == HWY_AVX3_SPR ? AmxState() : Amx::kAbsent;
  // Processors that have AMX multiply BF16 in vectors at only half the rate of F32.
  return {.bf16 = HWY_NATIVE_DOT_BF16 != 0 && amx != Amx::kRefused,
          .int8 = (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL) || HWY_TARGET == HWY_NEON_BF16,
          .amx = amx == Amx::kUsable};
}

void Multiply(const Product& product) {
  if (product.encoding == Encoding::kF32) {
    MultiplyVectors<Encoding::kF32>(product);
  } else if (product.encoding == Encoding::kInt16) {
    MultiplyVectors<Encoding::kInt16>(product);
  } else if (NativeDotProducts().amx) {
    MultiplyAmx(product);
  } else if (product.encoding == Encoding::kBf16) {
    MultiplyVectors<Encoding::kBf16>(product);
  } else {
    MultiplyVectors<Encoding::kInt8>(product);
  }
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(Multiply);
void Multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(Multiply)(product); }

HWY_EXPORT(NativeDotProducts);
DotProducts NativeDotProducts() { return HWY_DYNAMIC_DISPATCH(NativeDotProducts)(); }

}  // namespace ternd::cpu
#endif
