#include "kernels/cpu/simd/multiply.h"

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

// A few rows of A stay in the L1 cache while B passes by from L2.
template <Encoding Kind>
HWY_NOINLINE void MultiplyVectors(const Product& product) {
  for (int64_t row = 0; row < product.rows; row += kKernelRows) {
    for (int64_t strip = 0; strip < std::ssize(product.strips); ++strip) {
      Lookahead(product, row, kKernelRows, strip, 1).Advance();
      for (int64_t column = 0; column < kStripWidth; column += kKernelWidth) {
        if (product.rows - row > kKernelRows / 2) {
          MultiplyKernel<Kind, kKernelRows>(product, row, strip * kStripWidth + column);
        } else {
          MultiplyKernel<Kind, kKernelRows / 2>(product, row, strip * kStripWidth + column);
        }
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
