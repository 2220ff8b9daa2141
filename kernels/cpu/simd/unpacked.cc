#include "kernels/cpu/simd/unpacked.h"

#include <algorithm>
#include <type_traits>

#include "kernels/cpu/simd/prefetcher.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/unpacked.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/convert-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

// They stay in the L1 cache while each group of rows passes by.
constexpr int64_t kKeysAtOnce = 16;

// Enough independent sums to hide the latency of a multiplication.
constexpr int kSums = 8;

// A few keys' rows of B.
template <class T>
struct Keys {
  const T* data;
  int64_t stride, first, count;
};

// Calls use(keys, row, Rows) on each few keys and each group of 4, 2 or 1 rows.
template <class T, class Use>
HWY_INLINE void ForEachGroup(const UnpackedProduct& p, Use use) {
  const Matrix& b = p.b;
  for (int64_t first = 0; first < b.rows; first += kKeysAtOnce) {
    for (int64_t key = first + kKeysAtOnce; key < std::min(first + 2 * kKeysAtOnce, b.rows);
         ++key) {
      PrefetchRow(b.At(key), b.columns * sizeof(T));
    }
    const Keys<T> keys{reinterpret_cast<const T*>(b.At(first)), b.row_stride, first,
                       std::min(kKeysAtOnce, b.rows - first)};
    int64_t row = 0;
    for (; row + 4 <= p.rows; row += 4) use(keys, row, std::integral_constant<int, 4>());
    if ((p.rows & 2) != 0) use(keys, row, std::integral_constant<int, 2>());
    if ((p.rows & 1) != 0) use(keys, p.rows - 1, std::integral_constant<int, 1>());
  }
}

// Writes the sum of each vector's lanes. It halves all of them at once, in a tree.
HWY_INLINE void SumLanes(const Vector<float> (&sums)[kSums], float (&out)[kSums]) {
  constexpr hn::Full128<float> kBlock;
  HWY_UNROLL(2)
  for (int i = 0; i < kSums; i += 4) {
    auto pair = [](Vector<float> a, Vector<float> b) HWY_ATTR {
      return hn::Add(hn::InterleaveLower(kF32, a, b), hn::InterleaveUpper(kF32, a, b));
    };
    const auto four = pair(pair(sums[i], sums[i + 2]), pair(sums[i + 1], sums[i + 3]));
    HWY_ALIGN float blocks[kLanes];
    hn::Store(four, kF32, blocks);
    auto total = hn::Load(kBlock, blocks);
    for (int lane = 4; lane < kLanes; lane += 4) {
      total = hn::Add(total, hn::Load(kBlock, blocks + lane));
    }
    hn::StoreU(total, kBlock, out + i);
  }
}

template <int Rows, class T>
HWY_INLINE void ScoreGroup(const UnpackedProduct& p, const Keys<T>& keys, int64_t row) {
  constexpr int kKeys = kSums / Rows;
  const float* const a = p.a + row * p.a_stride;
  for (int64_t first = 0; first < keys.count; first += kKeys) {
    Vector<float> sums[kSums];
    const T* b[kKeys];
    HWY_UNROLL(8)
    for (auto& sum : sums) sum = hn::Zero(kF32);
    HWY_UNROLL(8)
    for (int k = 0; k < kKeys; ++k) {
      b[k] = keys.data + std::min(first + k, keys.count - 1) * keys.stride;
    }
    ForEachWindow(p.b.columns, [&](auto window) HWY_ATTR {
      HWY_UNROLL(8)
      for (int i = 0; i < kSums; ++i) {
        sums[i] = hn::MulAdd(window.Load(a + i / kKeys * p.a_stride),
                             LoadWide(window, b[i % kKeys]), sums[i]);
      }
    });
    float scores[kSums];
    SumLanes(sums, scores);
    HWY_UNROLL(4)
    for (int r = 0; r < Rows; ++r) {
      std::copy_n(scores + r * kKeys, kKeys, p.c + (row + r) * p.c_stride + keys.first + first);
    }
  }
}

// Adds to `Vectors` windows of `Rows` rows of C. Hiding what has no weight is slower and makes no
// difference to finite values, so it comes second, if need be.
template <int Rows, int Vectors, bool Hide = false, class T, class Window>
HWY_INLINE void AddWindows(const UnpackedProduct& p, const Keys<T>& keys, int64_t row,
                           Window window) {
  const float* const a = p.a + row * p.a_stride + keys.first;
  auto c = [&](int i) { return p.c + (row + i / Vectors) * p.c_stride + i % Vectors * kLanes; };
  Vector<float> sums[Rows * Vectors];
  HWY_UNROLL(8)
  for (int i = 0; i < Rows * Vectors; ++i) sums[i] = window.Load(c(i));
  const T* b = keys.data;
  for (int64_t key = 0; key < keys.count; ++key, b += keys.stride) {
    HWY_UNROLL(8)
    for (int i = 0; i < Rows * Vectors; ++i) {
      const float weight = a[i / Vectors * p.a_stride + key];
      if (Hide && weight == 0) continue;
      const auto value = LoadWide(window, b + i % Vectors * kLanes);
      sums[i] = hn::MulAdd(hn::Set(kF32, weight), value, sums[i]);
    }
  }
  if constexpr (!Hide) {
    auto spoiled = hn::MaskFalse(kF32);
    HWY_UNROLL(8)
    for (const auto& sum : sums) spoiled = hn::Or(spoiled, hn::IsNaN(sum));
    if (HWY_UNLIKELY(!hn::AllFalse(kF32, spoiled))) {
      return AddWindows<Rows, Vectors, true>(p, keys, row, window);
    }
  }
  HWY_UNROLL(8)
  for (int i = 0; i < Rows * Vectors; ++i) window.Store(sums[i], c(i));
}

template <int Rows, class T>
HWY_INLINE void AddGroup(const UnpackedProduct& p, const Keys<T>& keys, int64_t row) {
  constexpr int kVectors = std::min(kSums / Rows, 4);
  int64_t column = 0;
  for (; column + kVectors * kLanes <= p.b.columns; column += kVectors * kLanes) {
    AddWindows<Rows, kVectors>(p, keys, row, Window<true>{column, kLanes});
  }
  for (; column < p.b.columns; column += kLanes) {
    AddWindows<Rows, 1>(p, keys, row,
                        Window<false>{column, std::min(kLanes, p.b.columns - column)});
  }
}

HWY_FLATTEN void ScoreKeys(const UnpackedProduct& product) {
  const UnpackedProduct p = product;  // The stores could alias the original.
  WithType(p.b.dtype, [&]<class T>(T) HWY_ATTR {
    ForEachGroup<T>(p, [&](const Keys<T>& keys, int64_t row, auto rows)
                           HWY_ATTR { ScoreGroup<rows>(p, keys, row); });
  });
}

HWY_FLATTEN void AddValues(const UnpackedProduct& product) {
  const UnpackedProduct p = product;
  WithType(p.b.dtype, [&]<class T>(T) HWY_ATTR {
    ForEachGroup<T>(p, [&](const Keys<T>& keys, int64_t row, auto rows)
                           HWY_ATTR { AddGroup<rows>(p, keys, row); });
  });
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(ScoreKeys);
void ScoreKeys(const UnpackedProduct& product) { HWY_DYNAMIC_DISPATCH(ScoreKeys)(product); }

HWY_EXPORT(AddValues);
void AddValues(const UnpackedProduct& product) { HWY_DYNAMIC_DISPATCH(AddValues)(product); }

}  // namespace ternd::cpu
#endif
