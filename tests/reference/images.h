#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/reference/host_tensor.h"
#include "tests/reference/synthetic.h"

// Convolution and the VAE decoder in float64, straight from their formulas.
namespace ternd::reference {

// [batch, sizes..., channels].
struct Picture {
  static Picture Of(const HostTensor& tensor) {
    return {tensor.shape, {tensor.values.begin(), tensor.values.end()}};
  }

  int64_t channels() const { return shape.back(); }

  std::vector<int64_t> shape;
  std::vector<double> values;
};

// The fields are those of ConvOp, but a list has a value for every axis.
struct Filter {
  HostTensor weight;
  std::optional<HostTensor> bias;
  std::vector<int64_t> stride, padding, dilation;
  int64_t groups = 1;
};

// Of unit gain, with a bias, no stride or dilation, and the padding that keeps the size.
Filter RandomFilter(Random& random, std::vector<int64_t> weight_shape);

Picture Conv(const Picture& x, const Filter& filter);

// The mean of each group of channels and then its variance, group by group.
std::vector<double> MomentsOfGroups(const Picture& x, int64_t groups);

Picture GroupNorm(Picture x, int64_t groups, const HostTensor& weight, const HostTensor& bias);
Picture Silu(Picture x);
Picture Add(Picture x, const Picture& y);

// Repeats each pixel of [batch, height, width, channels] 2x2.
Picture Upsample(const Picture& x);

struct VaeShape {
  int64_t latent_channels, norm_groups;
  std::vector<int64_t> widths;  // Of each level, in the order in which they run.
  float stream_gain = 1;        // Of the layers that write the residual stream.
};

struct VaeCase {
  std::map<std::string, HostTensor, std::less<>> tensors;  // As diffusers names and shapes them.
  HostTensor latents;
  std::vector<double> pixels;
};

// A random decoder, and what it makes of `rows` by `columns` random tokens.
VaeCase RandomVaeCase(Random& random, const VaeShape& shape, int64_t rows, int64_t columns);

}  // namespace ternd::reference
