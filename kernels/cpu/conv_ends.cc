#include "kernels/cpu/conv_ends.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "kernels/cpu/simd/prefetcher.h"
#include "kernels/cpu/simd/rows.h"

namespace ternd::cpu {

absl::StatusOr<float*> NewZeros(Context& context, int64_t rows, int64_t columns) {
  ABSL_ASSIGN_OR_RETURN(float* const data, context.workspace.NewArray<float>(rows * columns));
  context.pool.ForEachRow(rows, columns, [&](int64_t row, int /*thread*/) {
    std::fill_n(data + row * columns, columns, 0.0F);
  });
  return data;
}

absl::StatusOr<Activation> ActivationOf(Context& context, const ConvStep& step) {
  const ChannelNorm& norm = step.norm;
  if (norm.weight == nullptr) return Activation{};
  const int64_t channels = step.in.channels;
  ABSL_ASSIGN_OR_RETURN(float* const scale, context.workspace.NewArray<float>(channels));
  ABSL_ASSIGN_OR_RETURN(float* const shift, context.workspace.NewArray<float>(channels));
  for (int64_t i = 0; i < channels; ++i) {
    const Affine affine = norm.At(static_cast<int>(i), step.in);
    scale[i] = affine.scale;
    shift[i] = affine.shift;
  }
  return Activation{scale, shift, norm.silu};
}

absl::StatusOr<Image> Activated(Context& context, const Image& image,
                                const Activation& activation) {
  if (activation.scale == nullptr) return image;
  Image result = image;
  result.dtype = DType::kF32;
  ABSL_ASSIGN_OR_RETURN(result.data, context.workspace.Allocate(result.bytes()));

  context.pool.ForEachRow(image.pixels(), image.channels, [&](int64_t pixel, int /*thread*/) {
    auto* const values = reinterpret_cast<float*>(result.AsMatrix().At(pixel));
    Widen(image.AsMatrix().At(pixel), image.dtype, image.channels, values);
    Activate(activation, values, image.channels);
  });
  return result;
}

absl::StatusOr<ConvFinisher> ConvFinisher::Make(Context& context, const ConvStep& step,
                                                int64_t slots) {
  ConvFinisher finisher(context, step, slots);
  ABSL_ASSIGN_OR_RETURN(finisher.bias_, NewZeros(context, 1, step.out.channels));
  for (int64_t i = 0; step.bias != nullptr && i < step.out.channels; ++i) {
    finisher.bias_[i] = step.bias[i] / step.out.step;
  }
  if (step.out_moments.groups > 0) {
    ABSL_ASSIGN_OR_RETURN(finisher.totals_, NewZeros(context, slots, 2 * step.out.channels));
  }
  return finisher;
}

void ConvFinisher::Finish(const PixelSums& sums, int64_t slot) const {
  const Image& out = step_.out;
  const PixelSink sink{out.channels,
                       step_.SumFactor(),
                       bias_,
                       step_.residual,
                       step_.to_bytes ? nullptr : out.data,
                       out.dtype,
                       totals_ == nullptr ? nullptr : totals_ + slot * 2 * out.channels};
  if (!FinishPixels(sums, sink)) context_.overflowed.store(true, std::memory_order_relaxed);
  for (int64_t i = 0; step_.to_bytes && i < std::ssize(sums.pixels); ++i) {
    if (sums.pixels[i] < 0) continue;
    const float* const values = sums.values + i * sums.stride;
    const int64_t at = sums.pixels[i] * out.channels + sums.first_channel;
    std::transform(values, values + sums.channels, reinterpret_cast<uint8_t*>(out.data) + at,
                   ColourByte);
  }
}

void ConvFinisher::Prefetch(const PixelSums& sums) const {
  if (step_.to_bytes) return;
  const Matrix out = step_.out.AsMatrix();
  for (const int64_t pixel : sums.pixels) {
    if (pixel < 0) continue;
    PrefetchRow(out.At(pixel, sums.first_channel), sums.channels * SizeOf(out.dtype));
  }
}

void ConvFinisher::StoreMoments() const {
  const auto [moments, groups] = step_.out_moments;
  const int64_t channels = step_.out.channels;
  context_.pool.ForEach(groups, [&](int64_t group, int /*thread*/) {
    const int64_t size = channels / groups;
    double total = 0;
    double squares = 0;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const float* const of_group = totals_ + slot * 2 * channels + group * size;
      for (int64_t i = 0; i < size; ++i) {
        total += of_group[i];
        squares += of_group[channels + i];
      }
    }
    moments[group] = Moments::Of(total, squares, step_.out.pixels() * size, step_.out.step);
  });
}

}  // namespace ternd::cpu
