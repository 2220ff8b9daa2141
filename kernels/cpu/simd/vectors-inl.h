// Vector types and helpers. Highway includes this file once for each instruction set.
#if defined(TERND_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERND_CPU_VECTORS_INL_H
#undef TERND_CPU_VECTORS_INL_H
#else
#define TERND_CPU_VECTORS_INL_H
#endif

#include <cstdint>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vector = hn::Vec<Tag<T>>;

inline constexpr Tag<float> kF32;
inline constexpr Tag<int32_t> kI32;
inline constexpr Tag<uint32_t> kU32;
inline constexpr Tag<int16_t> kI16;

// Of 32 bits.
inline constexpr int64_t kLanes = hn::MaxLanes(kF32);

// Reads and writes kLanes values of any type, or only the first `count`. The rest read as zero.
template <bool Whole>
struct Window {
  template <class T>
  HWY_INLINE auto Load(const T* row) const {
    const hn::Rebind<T, Tag<float>> tag;
    return Whole ? hn::LoadU(tag, row + first) : hn::LoadN(tag, row + first, count);
  }

  template <class V, class T>
  HWY_INLINE void Store(V values, T* row) const {
    const hn::DFromV<V> tag;
    Whole ? hn::StoreU(values, tag, row + first) : hn::StoreN(values, tag, row + first, count);
  }

  int64_t first, count;
};

// Calls `visit` with windows that cover `size` values.
template <class Visit>
HWY_INLINE void ForEachWindow(int64_t size, Visit visit) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) visit(Window<true>{first, kLanes});
  if (first < size) visit(Window<false>{first, size - first});
}

}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
