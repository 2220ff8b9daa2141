#include "kernels/cpu/simd/pixels.h"

#include <algorithm>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/pixels.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd/pixels-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ternd::cpu::HWY_NAMESPACE {
namespace {

void Activate(const Activation& activation, float* pixel, int64_t channels) {
  ForEachWindow(channels, [=](auto window) HWY_ATTR {
    window.Store(Activated(activation, window, window.Load(pixel)), pixel);
  });
}

template <class T>
HWY_INLINE void SumTapsOf(absl::Span<const std::byte* const> pixels, const float* weights,
                          const float* bias, int64_t channels, float* sums) {
  // Several windows at once hide the latency of their sums.
  auto sum_windows = [=](auto... windows) HWY_ATTR {
    Vector<float> parts[] = {windows.Load(bias)...};
    for (int64_t tap = 0; tap < std::ssize(pixels); ++tap) {
      const auto* const pixel = reinterpret_cast<const T*>(pixels[tap]);
      auto* part = parts;
      ((*part = hn::MulAdd(LoadWide(windows, pixel), windows.Load(weights + tap * channels), *part),
        ++part),
       ...);
    }
    const auto* part = parts;
    (windows.Store(*part++, sums), ...);
  };
  int64_t first = 0;
  auto whole = [&](int index) { return Window<true>{first + index * kLanes, kLanes}; };
  for (; first + 8 * kLanes <= channels; first += 8 * kLanes) {
    sum_windows(whole(0), whole(1), whole(2), whole(3), whole(4), whole(5), whole(6), whole(7));
  }
  for (; first + 2 * kLanes <= channels; first += 2 * kLanes) {
    sum_windows(whole(0), whole(1));
  }
  for (; first < channels; first += kLanes) {
    sum_windows(Window<false>{first, std::min(kLanes, channels - first)});
  }
}

void SumTaps(absl::Span<const std::byte* const> pixels, DType dtype, const float* weights,
             const float* bias, int64_t channels, float* sums) {
  WithType(dtype,
           [&]<class T>(T) HWY_ATTR { SumTapsOf<T>(pixels, weights, bias, channels, sums); });
}

// The arguments are copies, which the stores cannot alias.
template <class T>
HWY_INLINE bool FinishAs(const PixelSums sums, const PixelSink sink) {
  const auto factor = hn::Set(kF32, sink.factor);
  auto overflowed = hn::MaskFalse(kF32);
  ForEachWindow(sums.channels, [&](auto window) HWY_ATTR {
    const auto bias = window.Load(sink.bias + sums.first_channel);
    auto total = hn::Zero(kF32);
    auto squares = hn::Zero(kF32);
    for (int64_t i = 0; i < std::ssize(sums.pixels); ++i) {
      if (sums.pixels[i] < 0) continue;
      const int64_t at = sums.pixels[i] * sink.channels + sums.first_channel;
      float* const values = sums.values + i * sums.stride;
      auto x = hn::MulAdd(window.Load(values), factor, bias);
      if (sink.residual != nullptr) {
        x = hn::Add(x, LoadWide(window, reinterpret_cast<const T*>(sink.residual) + at));
      }
      total = hn::Add(total, x);
      squares = hn::MulAdd(x, x, squares);
      if (sink.out == nullptr) {
        window.Store(x, values);
      } else {
        StoreNarrow(window, x, reinterpret_cast<T*>(sink.out) + at, overflowed);
      }
    }
    if (sink.totals == nullptr) return;
    float* const totals = sink.totals + sums.first_channel;
    window.Store(hn::Add(window.Load(totals), total), totals);
    window.Store(hn::Add(window.Load(totals + sink.channels), squares), totals + sink.channels);
  });
  return hn::AllFalse(kF32, overflowed);
}

bool FinishPixels(const PixelSums& sums, const PixelSink& sink) {
  return WithType(sink.dtype, [&]<class T>(T) HWY_ATTR { return FinishAs<T>(sums, sink); });
}

}  // namespace
}  // namespace ternd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ternd::cpu {

HWY_EXPORT(Activate);
void Activate(const Activation& activation, float* pixel, int64_t channels) {
  HWY_DYNAMIC_DISPATCH(Activate)(activation, pixel, channels);
}

HWY_EXPORT(SumTaps);
void SumTaps(absl::Span<const std::byte* const> pixels, DType dtype, const float* weights,
             const float* bias, int64_t channels, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumTaps)(pixels, dtype, weights, bias, channels, sums);
}

HWY_EXPORT(FinishPixels);
bool FinishPixels(const PixelSums& sums, const PixelSink& sink) {
  return HWY_DYNAMIC_DISPATCH(FinishPixels)(sums, sink);
}

}  // namespace ternd::cpu
#endif
