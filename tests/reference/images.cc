#include "tests/reference/images.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/reference/reference.h"

namespace ternd::reference {
namespace {

int64_t Product(absl::Span<const int64_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

// The pixel of `x` under one tap of an output pixel, or nothing in the padding.
std::optional<int64_t> PixelUnder(const Picture& x, const Filter& filter, const Picture& out,
                                  int64_t pixel, int64_t tap) {
  int64_t index = 0;
  int64_t stride = 1;
  for (size_t axis = x.shape.size() - 2; axis > 0; --axis) {
    const int64_t at = pixel % out.shape[axis] * filter.stride[axis - 1] +
                       tap % filter.weight.shape[axis] * filter.dilation[axis - 1] -
                       filter.padding[axis - 1];
    if (at < 0 || at >= x.shape[axis]) return std::nullopt;
    index += at * stride;
    stride *= x.shape[axis];
    pixel /= out.shape[axis];
    tap /= filter.weight.shape[axis];
  }
  return index + pixel * stride;
}

double Dot(const double* x, const float* weights, int64_t size) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < size; ++i) sum += x[i] * weights[i];
  return sum;
}

// Runs the decoder, and draws each tensor as it comes to it.
class VaeDrawer {
 public:
  VaeDrawer(Random& random, const VaeShape& shape) : random_(random), shape_(shape) {}

  VaeCase Run(int64_t rows, int64_t columns) && {
    Picture x = Layer("post_quant_conv", Unpack(rows, columns), shape_.latent_channels, 1);
    x = Layer("decoder.conv_in", x, shape_.widths[0], 3, shape_.stream_gain);
    x = Resnet("decoder.mid_block.resnets.0.", x, x.channels());
    x = Add(x, Attend("decoder.mid_block.attentions.0.", x));
    x = Resnet("decoder.mid_block.resnets.1.", x, x.channels());
    for (size_t level = 0; level < shape_.widths.size(); ++level) {
      const std::string block = absl::StrCat("decoder.up_blocks.", level, ".");
      for (int i = 0; i < 3; ++i) {
        x = Resnet(absl::StrCat(block, "resnets.", i, "."), x, shape_.widths[level]);
      }
      if (level + 1 < shape_.widths.size()) {
        x = Layer(block + "upsamplers.0.conv", Upsample(x), x.channels(), 3);
      }
    }
    case_.pixels = Layer("decoder.conv_out", Silu(Norm("decoder.conv_norm_out", x)), 3, 3).values;
    return std::move(case_);
  }

 private:
  HostTensor& Draw(const std::string& name, int64_t size, float mean, float deviation) {
    return case_.tensors[name] = NormalTensor(random_, {size}, mean, deviation);
  }

  Picture Unpack(int64_t rows, int64_t columns) {
    const int64_t channels = 4 * shape_.latent_channels;
    case_.latents = NormalTensor(random_, {rows * columns, channels});
    const std::vector<float>& mean = Draw("bn.running_mean", channels, 0, 0.3F).values;
    const std::vector<float>& variance = Draw("bn.running_var", channels, 3, 0.3F).values;
    Picture x{{1, 2 * rows, 2 * columns, shape_.latent_channels}};
    for (int64_t i = 0; i < rows * columns * channels; ++i) {
      const int64_t pixel = i / x.channels(), y = pixel / (2 * columns), at = pixel % (2 * columns);
      const int64_t channel = 4 * (i % x.channels()) + 2 * (y % 2) + at % 2;
      const double latent = case_.latents.values[(y / 2 * columns + at / 2) * channels + channel];
      x.values.push_back(latent * std::sqrt(variance[channel] + 1e-4) + mean[channel]);
    }
    return x;
  }

  Picture Layer(const std::string& module, const Picture& x, int64_t outputs, int64_t side,
                float gain = 1) {
    const int64_t inputs = x.channels(), taps = side * side;
    Filter filter = RandomFilter(random_, {outputs, side, side, inputs});
    HostTensor& stored = case_.tensors[module + ".weight"];
    stored = {DType::kF32, {outputs, inputs, side, side}, filter.weight.values};
    for (int64_t i = 0; i < std::ssize(stored.values); ++i) {
      const int64_t output = i / inputs / taps, tap = i / inputs % taps, input = i % inputs;
      stored.values[(output * inputs + input) * taps + tap] = filter.weight.values[i] *= gain;
    }
    if (absl::StrContains(module, "attentions")) stored.shape.resize(2);
    filter.bias = Draw(module + ".bias", outputs, 0, 0.2F * gain);
    return Conv(x, filter);
  }

  Picture Norm(const std::string& module, const Picture& x) {
    const HostTensor& weight = Draw(module + ".weight", x.channels(), 1, 0.2F);
    return GroupNorm(x, shape_.norm_groups, weight, Draw(module + ".bias", x.channels(), 0, 0.2F));
  }

  Picture Resnet(const std::string& prefix, const Picture& x, int64_t width) {
    Picture h = Layer(prefix + "conv1", Silu(Norm(prefix + "norm1", x)), width, 3);
    h = Layer(prefix + "conv2", Silu(Norm(prefix + "norm2", h)), width, 3, shape_.stream_gain);
    return Add(h, width == x.channels() ? x : Layer(prefix + "conv_shortcut", x, width, 1));
  }

  Picture Attend(const std::string& prefix, const Picture& x) {
    Picture h = Norm(prefix + "group_norm", x);
    auto project = [&](const char* name) {
      const std::vector<double> values = Layer(prefix + name, h, h.channels(), 1).values;
      return HostTensor{DType::kF32,
                        {1, 1, h.shape[1] * h.shape[2], h.channels()},
                        {values.begin(), values.end()}};
    };
    h.values = Attention({project("to_q"), project("to_k"), project("to_v")});
    return Layer(prefix + "to_out.0", h, h.channels(), 1, shape_.stream_gain);
  }

  Random& random_;
  const VaeShape& shape_;
  VaeCase case_;
};

}  // namespace

Filter RandomFilter(Random& random, std::vector<int64_t> weight_shape) {
  const auto terms = static_cast<float>(Product(absl::MakeSpan(weight_shape).subspan(1)));
  Filter filter{NormalTensor(random, weight_shape, 0, 1 / std::sqrt(terms)),
                NormalTensor(random, {weight_shape[0]}, 0, 0.2F)};
  for (size_t axis = 1; axis + 1 < weight_shape.size(); ++axis) {
    filter.stride.push_back(1);
    filter.padding.push_back(weight_shape[axis] / 2);
    filter.dilation.push_back(1);
  }
  return filter;
}

Picture Conv(const Picture& x, const Filter& filter) {
  const std::vector<int64_t>& kernel = filter.weight.shape;
  const int64_t outputs = kernel.front(), inputs = kernel.back();
  const int64_t taps = Product(kernel) / outputs / inputs;
  Picture out{x.shape};
  out.shape.back() = outputs;
  for (size_t i = 0; i + 2 < x.shape.size(); ++i) {
    const int64_t reach = filter.dilation[i] * (kernel[i + 1] - 1) + 1;
    out.shape[i + 1] = (x.shape[i + 1] + 2 * filter.padding[i] - reach) / filter.stride[i] + 1;
  }
  out.values.resize(Product(out.shape));
#pragma omp parallel for
  for (int64_t pixel = 0; pixel < std::ssize(out.values) / outputs; ++pixel) {
    double* const sums = &out.values[pixel * outputs];
    if (filter.bias) std::ranges::copy(filter.bias->values, sums);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const std::optional<int64_t> under = PixelUnder(x, filter, out, pixel, tap);
      for (int64_t output = 0; under && output < outputs; ++output) {
        const int64_t group = output / (outputs / filter.groups);
        sums[output] += Dot(&x.values[*under * x.channels() + group * inputs],
                            &filter.weight.values[(output * taps + tap) * inputs], inputs);
      }
    }
  }
  return out;
}

std::vector<double> MomentsOfGroups(const Picture& x, int64_t groups) {
  const int64_t size = x.channels() / groups;
  const auto count = static_cast<double>(x.values.size()) / static_cast<double>(groups);
  std::vector<double> moments(2 * groups);
  auto of_value = [&](int64_t i) { return &moments[i / size % groups * 2]; };
  for (int64_t i = 0; i < std::ssize(x.values); ++i) of_value(i)[0] += x.values[i] / count;
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    of_value(i)[1] += std::pow(x.values[i] - of_value(i)[0], 2) / count;
  }
  return moments;
}

Picture GroupNorm(Picture x, int64_t groups, const HostTensor& weight, const HostTensor& bias) {
  const std::vector<double> moments = MomentsOfGroups(x, groups);
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    const int64_t channel = i % x.channels(), group = channel / (x.channels() / groups);
    const double unit =
        (x.values[i] - moments[2 * group]) / std::sqrt(moments[2 * group + 1] + 1e-6);
    x.values[i] = unit * weight.values[channel] + bias.values[channel];
  }
  return x;
}

Picture Silu(Picture x) {
  for (double& value : x.values) value /= 1 + std::exp(-value);
  return x;
}

Picture Add(Picture x, const Picture& y) {
  std::ranges::transform(x.values, y.values, x.values.begin(), std::plus<>());
  return x;
}

Picture Upsample(const Picture& x) {
  const int64_t width = x.shape[2];
  Picture out{{x.shape[0], 2 * x.shape[1], 2 * width, x.channels()}};
  for (int64_t line = 0; line < out.shape[0] * out.shape[1]; ++line) {
    for (int64_t at = 0; at < 2 * width; ++at) {
      const double* const pixel = &x.values[(line / 2 * width + at / 2) * x.channels()];
      out.values.insert(out.values.end(), pixel, pixel + x.channels());
    }
  }
  return out;
}

VaeCase RandomVaeCase(Random& random, const VaeShape& shape, int64_t rows, int64_t columns) {
  return VaeDrawer(random, shape).Run(rows, columns);
}

}  // namespace ternd::reference
