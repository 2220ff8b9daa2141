#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/core/portable.h"
#include "kernels/core/types.h"
#include "kernels/core/views.h"

// The arguments of a backend's convolution. Pointers are in the backend's memory.
//
// One step is a whole layer of an image decoder, so that an image is written once and read once:
// group norm is measured where an image is made, and applied where it is used.
namespace ternd {

// Depth, height and width. With fewer axes, the first have size 1.
inline constexpr int kImageAxes = 3;

// Dense [batch, depth, height, width, channels].
struct Image {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t batch = 1;
  int64_t size[kImageAxes] = {1, 1, 1};
  int64_t channels = 0;
  float step = 1;  // What a stored 1 stands for: a power of two, which gives F16 more range.

  TERND_HOST_DEVICE int64_t height() const { return size[1]; }
  TERND_HOST_DEVICE int64_t width() const { return size[2]; }
  TERND_HOST_DEVICE int64_t pixels() const { return batch * size[0] * size[1] * size[2]; }
  int64_t bytes() const { return pixels() * channels * SizeOf(dtype); }

  // A row for each pixel.
  Matrix AsMatrix() const { return {data, dtype, pixels(), channels, channels}; }
};

// Output o takes, for tap k, the input at o * stride + k * dilation - padding, or zero outside.
struct ConvAxis {
  int64_t kernel = 1, stride = 1, padding = 0, dilation = 1;

  int64_t reach() const { return dilation * (kernel - 1) + 1; }
  int64_t OutSize(int64_t in) const { return (in + 2 * padding - reach()) / stride + 1; }

  bool operator==(const ConvAxis&) const = default;
};

// Three taps that keep the size.
inline constexpr ConvAxis kSameAxis{.kernel = 3, .padding = 1};

// All about a convolution that does not depend on the image. Its weight is
// [outputs, depth, height, width, inputs / groups], and is not flipped.
struct Convolution {
  int64_t inputs = 0, outputs = 0, groups = 1;
  ConvAxis axes[kImageAxes] = {};
  // Each pixel is first repeated 2x2. Needs one group, no depth, and kSameAxis on the other two.
  bool upsample = false;

  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  int64_t weights_per_output() const { return taps() * (inputs / groups); }

  Matrix WeightAt(std::byte* data, DType dtype) const {
    return {data, dtype, outputs, weights_per_output(), weights_per_output()};
  }

  // The sizes of the result for `in`, with its type and no memory.
  Image ResultFor(const Image& in) const {
    Image out{.dtype = in.dtype, .batch = in.batch, .channels = outputs};
    for (int i = 0; i < kImageAxes; ++i) {
      out.size[i] = axes[i].OutSize(upsample && i > 0 ? 2 * in.size[i] : in.size[i]);
    }
    return out;
  }
};

// On each axis of an upsampling convolution, the three taps of output 2i + phase fall on only two
// pixels of the small image: i + phase - 1 and the next. This says on which. With the weights that
// share a pixel summed, four 2x2 convolutions do the job in 4/9 of the work.
TERND_HOST_DEVICE constexpr int FoldedTap(int phase, int tap) { return (tap + 1 - phase) / 2; }

struct Moments {
  // From the sum of `count` stored values and that of their squares.
  TERND_HOST_DEVICE static Moments Of(double total, double squares, int64_t count, double step) {
    const double mean = total / static_cast<double>(count);
    const double variance = squares / static_cast<double>(count) - mean * mean;
    return {static_cast<float>(mean * step),
            static_cast<float>(variance < 0 ? 0 : variance * step * step)};
  }

  float mean, variance;
};

// Of each group of adjacent channels, over all the pixels of an image.
struct GroupMoments {
  Moments* data = nullptr;  // [groups]
  int64_t groups = 0;
};

struct Affine {
  float scale, shift;
};

// (x - mean) / sqrt(variance + eps) * weight + bias, and then SiLU if asked. Without moments, it
// is x * weight + bias.
struct ChannelNorm {
  const float* weight = nullptr;  // [channels]. If null, the whole is left out.
  const float* bias = nullptr;    // [channels]
  GroupMoments moments;
  float eps = 0;
  bool silu = false;

  // All but the SiLU, for the stored values of one of the image's channels.
  TERND_HOST_DEVICE Affine At(int channel, const Image& image) const {
    if (moments.groups == 0) return {weight[channel] * image.step, bias[channel]};
    const int group_size = static_cast<int>(image.channels) / static_cast<int>(moments.groups);
    const auto [mean, variance] = moments.data[channel / group_size];
    const float scale = weight[channel] / sqrtf(variance + eps);
    return {scale * image.step, bias[channel] - mean * scale};
  }
};

// out = convolution(norm(in)) + bias + residual. The padding's zeros come after the norm.
//
// A step has either a `weight` or a `filter`.
// - With a weight it is only a convolution and a bias, on images whose step is 1. Operands are as
//   precise as `in`, and a value that is not finite reaches exactly the outputs whose sum it is in.
// - With a filter it has every option. Operands are as precise as F16, and such a value may reach
//   the neighbours of those outputs too.
struct ConvStep {
  Convolution convolution;
  Image in;  // Any type.
  ChannelNorm norm;

  Matrix weight;                      // From Convolution::WeightAt(), of any type.
  const std::byte* filter = nullptr;  // From Backend::PackFilter().

  const float* bias = nullptr;  // [outputs], or null.

  Image out;              // Any type.
  bool to_bytes = false;  // `out` gets a byte for each value instead, its ColourByte().

  // These two need `out` to be F16.
  const std::byte* residual = nullptr;  // Stored as `out` is, which it may be.
  GroupMoments out_moments;  // If there are groups, gets those of `out` before it is rounded.

  // From sums of the norm's results, or of stored values if there is no norm, to stored values.
  TERND_HOST_DEVICE float SumFactor() const {
    return (norm.weight == nullptr ? in.step : 1) / out.step;
  }
};

// From [-1, 1] to the nearest of 0 to 255. NaN gives 0.
TERND_HOST_DEVICE constexpr uint8_t ColourByte(float value) {
  if (value >= 1) return 255;
  return value > -1 ? static_cast<uint8_t>(value * 127.5F + 128) : 0;
}

}  // namespace ternd
