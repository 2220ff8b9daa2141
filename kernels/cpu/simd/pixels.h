#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "kernels/core/types.h"

// The element-wise maths on either side of a convolution.
namespace ternd::cpu {

// A ChannelNorm, worked out: x * scale + shift, and then SiLU if asked.
struct Activation {
  const float* scale = nullptr;  // [channels]. If null, values pass unchanged.
  const float* shift = nullptr;  // [channels]
  bool silu = false;
};

// The channels of one pixel, in place. The activation has a scale.
void Activate(const Activation& activation, float* pixel, int64_t channels);

// For each channel, sums = bias + the sum over taps of pixel * weight. `weights` is
// [taps][channels].
void SumTaps(absl::Span<const std::byte* const> pixels, DType dtype, const float* weights,
             const float* bias, int64_t channels, float* sums);

// The sums of a few pixels, for a run of channels.
struct PixelSums {
  float* values;   // [pixels][channels]
  int64_t stride;  // From one pixel to the next.
  int64_t first_channel, channels;
  absl::Span<const int64_t> pixels;  // The place of each in the image, or negative to skip it.
};

// Where sums go. Arrays start at channel 0 of pixel 0.
struct PixelSink {
  int64_t channels;
  float factor;
  const float* bias;
  const std::byte* residual;  // Or null.
  std::byte* out;             // Or null, to leave the results in place of the sums.
  DType dtype;                // Of those two.
  float* totals;  // Or null. Results are added to [channels], their squares to the next.
};

// out = sums * factor + bias + residual. Returns false if a finite value became infinite in F16.
bool FinishPixels(const PixelSums& sums, const PixelSink& sink);

}  // namespace ternd::cpu
