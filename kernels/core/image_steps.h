#pragma once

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
  float mean, variance;
};

// Of each group of adjacent channels, over all the pixels of an image.
struct GroupMoments {
  Moments* data = nullptr;  // [groups]
  int64_t groups = 0;
};

// (x - mean) / sqrt(variance + eps) * weight + bias, and then SiLU if asked. Without moments, it
// is x * weight + bias.
struct ChannelNorm {
  const float* weight = nullptr;  // [channels]. If null, the whole is left out.
  const float* bias = nullptr;    // [channels]
  GroupMoments moments;
  float eps = 0;
  bool silu = false;
};

// out = convolution(norm(in)) + bias + residual. The padding's zeros come after the norm.
struct ConvStep {
  Convolution convolution;
  Image in;  // Any type.
  ChannelNorm norm;

  // One of the two. With `weight`, a value that is not finite reaches exactly the outputs whose sum
  // it is in. With `filter` it may reach their neighbours too, and operands are only as precise
  // as the backend's activation type.
  Matrix weight;                      // From Convolution::WeightAt(), of any type.
  const std::byte* filter = nullptr;  // From Backend::PackFilter().

  const float* bias = nullptr;  // [outputs], or null.
  // Null, or laid out as `out`, which it may be. Needs `filter`, and the activation type in `out`.
  const std::byte* residual = nullptr;

  Image out;                 // Any type.
  GroupMoments out_moments;  // If there are groups, gets those of `out` before it is rounded.
  bool to_bytes = false;     // `out` gets a byte for each value instead, its ColourByte().
};

// From [-1, 1] to the nearest of 0 to 255. NaN gives 0.
TERND_HOST_DEVICE constexpr uint8_t ColourByte(float value) {
  if (value >= 1) return 255;
  return value > -1 ? static_cast<uint8_t>(value * 127.5F + 128) : 0;
}

}  // namespace ternd
