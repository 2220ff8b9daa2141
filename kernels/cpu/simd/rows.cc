#include "kernels/cpu/simd/rows.h"

#include <cmath>
#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/rows.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/exp2-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

template <class Half>
void WidenFrom(const std::byte* from, int64_t size, float* to) {
  ForEachWindow(size, [=](auto window) HWY_ATTR {
    window.Store(LoadWide(window, reinterpret_cast<const Half*>(from)), to);
  });
}

void Widen(const std::byte* from, DType dtype, int64_t size, float* to) {
  if (dtype == DType::kF16) {
    WidenFrom<hwy::float16_t>(from, size, to);
  } else if (dtype == DType::kBF16) {
    WidenFrom<hwy::bfloat16_t>(from, size, to);
  } else {
    std::memcpy(to, from, size * sizeof(float));
  }
}

template <class Half>
bool NarrowTo(const float* from, int64_t size, std::byte* to) {
  auto overflowed = hn::MaskFalse(kF32);
  ForEachWindow(size, [=, &overflowed](auto window) HWY_ATTR {
    StoreNarrow(window, window.Load(from), reinterpret_cast<Half*>(to), overflowed);
  });
  return hn::AllFalse(kF32, overflowed);
}

bool Narrow(const float* from, int64_t size, DType dtype, std::byte* to) {
  if (dtype == DType::kF16) return NarrowTo<hwy::float16_t>(from, size, to);
  if (dtype == DType::kBF16) return NarrowTo<hwy::bfloat16_t>(from, size, to);
  std::memcpy(to, from, size * sizeof(float));
  return true;
}

void Scale(float* x, int64_t size, float factor) {
  ForEachWindow(size, [=](auto window) HWY_ATTR {
    window.Store(hn::Mul(window.Load(x), hn::Set(kF32, factor)), x);
  });
}

// 1 / sqrt(mean(x^2) + eps).
HWY_INLINE Vector<float> InverseRms(const float* x, int64_t size, float eps) {
  auto squares = hn::Zero(kF32);
  ForEachWindow(size, [&](auto window) HWY_ATTR {
    squares = hn::MulAdd(window.Load(x), window.Load(x), squares);
  });
  return hn::Set(kF32,
                 1 / std::sqrt(hn::ReduceSum(kF32, squares) / static_cast<float>(size) + eps));
}

void NormModulate(const NormModulateStep& step, int64_t token, float* out) {
  const auto* const x = reinterpret_cast<const float*>(step.stream.At(token));
  const int64_t size = step.stream.columns;
  auto sum = hn::Zero(kF32);
  ForEachWindow(size, [&](auto window) HWY_ATTR { sum = hn::Add(sum, window.Load(x)); });
  const auto mean = hn::Set(kF32, hn::ReduceSum(kF32, sum) / static_cast<float>(size));
  ForEachWindow(size,
                [&](auto window) HWY_ATTR { window.Store(hn::Sub(window.Load(x), mean), out); });
  const auto inverse = InverseRms(out, size, step.eps);
  ForEachWindow(size, [&](auto window) HWY_ATTR {
    const auto unit = hn::Mul(window.Load(out), inverse);
    window.Store(hn::MulAdd(unit, window.Load(step.scale), hn::Add(unit, window.Load(step.shift))),
                 out);
  });
}

void NormRope(const QkNormRope& qk, const float* weight, int64_t token, float* head) {
  const auto inverse = InverseRms(head, qk.head_dim, qk.eps);
  const auto each_twice = hn::IndicesFromVec(kF32, hn::ShiftRight<1>(hn::Iota(kI32, 0)));
  const float* const cos = qk.cos + token * (qk.head_dim / 2);
  const float* const sin = qk.sin + token * (qk.head_dim / 2);
  ForEachWindow(qk.head_dim, [&](auto window) HWY_ATTR {
    auto for_pairs = [&](const float* table) HWY_ATTR {
      const auto half = hn::LoadN(kF32, table + window.first / 2, window.count / 2);
      return hn::TableLookupLanes(half, each_twice);
    };
    const auto x = hn::Mul(hn::Mul(window.Load(head), inverse), window.Load(weight));
    const auto across = hn::Mul(hn::Reverse2(kF32, x), for_pairs(sin));
    window.Store(hn::MulAddSub(x, for_pairs(cos), across), head);
  });
}

void SwiGlu(float* gate, const float* value, int64_t size) {
  ForEachWindow(size, [=](auto window) HWY_ATTR {
    window.Store(hn::Mul(Silu(window.Load(gate)), window.Load(value)), gate);
  });
}

void AddGated(const float* x, const float* gate, int64_t size, float* stream) {
  ForEachWindow(size, [=](auto window) HWY_ATTR {
    window.Store(hn::MulAdd(window.Load(gate), window.Load(x), window.Load(stream)), stream);
  });
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(Widen);
void Widen(const std::byte* from, DType dtype, int64_t size, float* to) {
  HWY_DYNAMIC_DISPATCH(Widen)(from, dtype, size, to);
}

HWY_EXPORT(Narrow);
bool Narrow(const float* from, int64_t size, DType dtype, std::byte* to) {
  return HWY_DYNAMIC_DISPATCH(Narrow)(from, size, dtype, to);
}

HWY_EXPORT(Scale);
void Scale(float* x, int64_t size, float factor) { HWY_DYNAMIC_DISPATCH(Scale)(x, size, factor); }

HWY_EXPORT(NormModulate);
void NormModulate(const NormModulateStep& step, int64_t token, float* out) {
  HWY_DYNAMIC_DISPATCH(NormModulate)(step, token, out);
}

HWY_EXPORT(NormRope);
void NormRope(const QkNormRope& qk, const float* weight, int64_t token, float* head) {
  HWY_DYNAMIC_DISPATCH(NormRope)(qk, weight, token, head);
}

HWY_EXPORT(SwiGlu);
void SwiGlu(float* gate, const float* value, int64_t size) {
  HWY_DYNAMIC_DISPATCH(SwiGlu)(gate, value, size);
}

HWY_EXPORT(AddGated);
void AddGated(const float* x, const float* gate, int64_t size, float* stream) {
  HWY_DYNAMIC_DISPATCH(AddGated)(x, gate, size, stream);
}

}  // namespace ternd::cpu
#endif
