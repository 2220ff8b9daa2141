#include "tests/kernels/flux_reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "tests/reference/reference.h"

namespace ternd::test {
namespace {

template <class Function>
HostTensor Tabulate(int64_t rows, int64_t columns, const Function& function) {
  HostTensor out{DType::kF32, {rows, columns}};
  for (int64_t i = 0; i < rows * columns; ++i)
    out.values.push_back(function(i / columns, i % columns));
  return out;
}

double At(const HostTensor& x, int64_t row, int64_t column) {
  return x.values[row * x.shape.back() + column];
}

HostTensor Rows(const HostTensor& x, int64_t first, int64_t count) {
  return Tabulate(count, x.shape[1], [&](int64_t r, int64_t c) { return At(x, first + r, c); });
}

HostTensor Join(HostTensor top, const HostTensor& bottom) {
  top.shape[0] += std::ssize(bottom.values) / top.shape[1];
  top.values.insert(top.values.end(), bottom.values.begin(), bottom.values.end());
  return top;
}

HostTensor Shaped(std::vector<int64_t> shape, const std::vector<double>& values) {
  return {DType::kF32, std::move(shape), {values.begin(), values.end()}};
}

double Silu(double x) { return x / (1 + std::exp(-x)); }

HostTensor Silu(HostTensor x) {
  for (float& value : x.values) value = Silu(value);
  return x;
}

HostTensor Linear(const FluxModel& model, const std::string& name, const HostTensor& x) {
  const HostWeight& weight = *model.weights.at(name);
  return Shaped({x.shape[0], weight.type().rows()}, ReferenceLinear(x, weight));
}

// `vectors` has the shift and then the scale, from vector `first` on.
HostTensor Modulate(const HostTensor& x, const HostTensor& vectors, int64_t first, double eps) {
  const int64_t width = x.shape[1];
  std::vector<double> mean(x.shape[0]), square(x.shape[0]);
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    mean[i / width] += double{x.values[i]} / width;
    square[i / width] += std::pow(x.values[i], 2.0) / width;
  }
  const float* const shift = &vectors.values[first * width];
  return Tabulate(x.shape[0], width, [&](int64_t t, int64_t c) {
    const double normed = (At(x, t, c) - mean[t]) / std::sqrt(square[t] - mean[t] * mean[t] + eps);
    return normed * (1.0 + shift[width + c]) + shift[c];
  });
}

void AddGated(const HostTensor& update, const HostTensor& vectors, int64_t index, HostTensor& x) {
  const int64_t width = x.shape[1];
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    x.values[i] += vectors.values[index * width + i % width] * update.values[i];
  }
}

// Part `part` of p = [q, k, v]. With a `norm` it is normalised and turned, as from token `first`.
HostTensor Heads(const DoubleStackInputs& in, const HostTensor& p, int64_t part,
                 const HostTensor* norm, int64_t first) {
  const int64_t width = in.model.config.width, dim = in.model.config.head_dim;
  HostTensor x =
      Tabulate(p.shape[0], width, [&](int64_t t, int64_t c) { return At(p, t, part * width + c); });
  for (int64_t start = 0; norm != nullptr && start < std::ssize(x.values); start += dim) {
    float* const head = &x.values[start];
    const double rms =
        std::sqrt(std::inner_product(head, head + dim, head, 0.0) / dim + in.model.config.eps);
    for (int64_t i = 0; i < dim; i += 2) {
      const double a = head[i] * norm->values[i] / rms, b = head[i + 1] * norm->values[i + 1] / rms;
      const double cos = At(in.cos, first + start / width, i / 2);
      const double sin = At(in.sin, first + start / width, i / 2);
      head[i] = a * cos - b * sin;
      head[i + 1] = a * sin + b * cos;
    }
  }
  return x;
}

HostTensor DoubleBlock(const DoubleStackInputs& in, int64_t index, const HostTensor& h) {
  struct Side {
    std::string prefix;
    const HostTensor& vectors;
    int64_t first, count;
  };
  const FluxModel& model = in.model;
  const TransformerConfig& config = model.config;
  const Side sides[] = {
      {absl::StrCat("double_blocks.", index, ".txt_"), in.text_modulation, 0, in.text_tokens},
      {absl::StrCat("double_blocks.", index, ".img_"), in.image_modulation, in.text_tokens,
       h.shape[0] - in.text_tokens}};

  const HostTensor empty = Rows(h, 0, 0);
  reference::AttentionInputs all{empty, empty, empty, AttentionLayout::kBshd};
  for (const auto& [prefix, vectors, first, count] : sides) {
    const HostTensor p =
        Linear(model, prefix + "attn.qkv", Modulate(Rows(h, first, count), vectors, 0, config.eps));
    all.q = Join(all.q, Heads(in, p, 0, &model.norms.at(prefix + "attn.norm.query_norm"), first));
    all.k = Join(all.k, Heads(in, p, 1, &model.norms.at(prefix + "attn.norm.key_norm"), first));
    all.v = Join(all.v, Heads(in, p, 2, nullptr, first));
  }
  all.q.shape = all.k.shape = all.v.shape = {1, h.shape[0], config.num_heads(), config.head_dim};
  const HostTensor attended = Shaped(h.shape, reference::Attention(all));

  HostTensor out = empty;
  for (const auto& [prefix, vectors, first, count] : sides) {
    HostTensor x = Rows(h, first, count);
    AddGated(Linear(model, prefix + "attn.proj", Rows(attended, first, count)), vectors, 2, x);
    const HostTensor p = Linear(model, prefix + "mlp.0", Modulate(x, vectors, 3, config.eps));
    const HostTensor mlp = Tabulate(count, config.mlp_width, [&](int64_t t, int64_t c) {
      return Silu(At(p, t, c)) * At(p, t, config.mlp_width + c);
    });
    AddGated(Linear(model, prefix + "mlp.2", mlp), vectors, 5, x);
    out = Join(out, x);
  }
  return out;
}

HostTensor Embed(const FluxModel& model, const std::string& name, double level) {
  const int64_t half = model.config.time_channels / 2;
  const HostTensor waves = Tabulate(1, 2 * half, [&](int64_t, int64_t i) {
    const double angle = 1000 * level * std::exp(-std::log(10000.0) * (i % half) / half);
    return i < half ? std::cos(angle) : std::sin(angle);
  });
  return Linear(model, name + ".out_layer", Silu(Linear(model, name + ".in_layer", waves)));
}

// The angles of the rotary tables.
std::vector<double> Angles(const TransformerConfig& config, const Prompt& prompt) {
  std::vector<double> angles;
  auto add = [&](const std::array<int64_t, 4>& position) {
    for (size_t axis = 0; axis < position.size(); ++axis) {
      for (int64_t c = 0; c < config.rope_axes[axis]; c += 2) {
        angles.push_back(position[axis] /
                         std::pow(config.rope_theta, 1.0 * c / config.rope_axes[axis]));
      }
    }
  };
  auto add_image = [&](int64_t time, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows * columns; ++i) add({time, i / columns, i % columns, 0});
  };
  for (int64_t i = 0; i < prompt.text.shape[0]; ++i) add({0, 0, 0, i});
  add_image(0, prompt.height / 16, prompt.width / 16);
  for (int64_t r = 0; r < std::ssize(prompt.references); ++r) {
    add_image(10 * (r + 1), prompt.references[r].shape[0], prompt.references[r].shape[1]);
  }
  return angles;
}

}  // namespace

std::shared_ptr<const HostWeight> DenseWeight(const HostTensor& values) {
  constexpr WeightFormat kFormats[] = {WeightFormat::kF32, WeightFormat::kF16, WeightFormat::kBf16};
  const WeightType type =
      WeightType::Make(kFormats[static_cast<int>(values.dtype)], values.shape).value();
  const std::string bytes(values.Bytes());
  return std::make_shared<HostWeight>(HostWeight::Make(type, {bytes.begin(), bytes.end()}).value());
}

FluxModel RandomBlocks(reference::Random& random, const TransformerConfig& config) {
  FluxModel model{config};
  Transformer parts(config);
  for (const auto& slot : parts.BlockWeights()) {
    model.weights[slot.name] = reference::RandomWeight(random, slot.rows, slot.columns);
  }
  for (const auto& slot : parts.Norms()) {
    model.norms[slot.name] = reference::NormalTensor(random, {config.head_dim}, 1.2F, 0.2F);
  }
  return model;
}

FluxModel RandomModel(reference::Random& random, const TransformerConfig& config) {
  FluxModel model = RandomBlocks(random, config);
  for (const auto& slot : Transformer(config).OtherWeights()) {
    auto draw = [&](int64_t r, int64_t c) {
      return r < slot.rows && c < slot.columns ? random.Normal() / std::sqrt(slot.columns) : 0;
    };
    model.weights[slot.name] = DenseWeight(
        Tabulate(RoundUp(slot.rows, 128), RoundUp(slot.columns, 128), draw).As(DType::kBF16));
  }
  return model;
}

std::vector<double> ReferenceLinear(const HostTensor& x, const HostWeight& weight) {
  const WeightType& type = weight.type();
  if (x.values.empty()) return {};
  if (type.is_ternary()) return reference::Linear(x, weight);
  const Tensor stored{*TraitsOf(type.format()).dtype,
                      Shape::Make("the weight", {type.rows(), type.columns()}).value()};
  const HostTensor matrix = HostTensor::FromBytes(
      stored, absl::Cord(std::string(weight.bytes().begin(), weight.bytes().end())));
  std::vector<double> out;
  for (auto token = x.values.begin(); token != x.values.end(); token += x.shape[1]) {
    for (int64_t row = 0; row < type.rows(); ++row) {
      out.push_back(
          std::inner_product(token, token + x.shape[1], &matrix.values[row * type.columns()], 0.0));
    }
  }
  return out;
}

HostTensor ReferenceDoubleBlocks(const DoubleStackInputs& inputs) {
  HostTensor h = inputs.h;
  for (int64_t i = 0; i < inputs.model.config.double_blocks; ++i) h = DoubleBlock(inputs, i, h);
  return h;
}

HostTensor ReferenceVelocity(const FluxModel& model, const Prompt& prompt,
                             const HostTensor& latents, double sigma) {
  const TransformerConfig& config = model.config;
  HostTensor time = Embed(model, "time_in", sigma);
  if (config.has_guidance && prompt.guidance) {
    const HostTensor guidance = Embed(model, "guidance_in", *prompt.guidance);
    std::ranges::transform(time.values, guidance.values, time.values.begin(), std::plus());
  }
  time = Silu(time);

  HostTensor images = latents;
  for (const HostTensor& reference : prompt.references) images = Join(images, reference);
  const HostTensor h = Join(Linear(model, "txt_in", prompt.text), Linear(model, "img_in", images));
  const std::vector<double> angles = Angles(config, prompt);
  const int64_t pairs = config.head_dim / 2;
  auto table = [&](double (*wave)(double)) {
    return Tabulate(h.shape[0], pairs,
                    [&](int64_t t, int64_t p) { return wave(angles[t * pairs + p]); });
  };

  reference::StackInputs singles{.cos = table(std::cos),
                                 .sin = table(std::sin),
                                 .num_heads = config.num_heads(),
                                 .eps = config.eps};
  singles.h = ReferenceDoubleBlocks(
      {model, h, prompt.text.shape[0], Linear(model, "double_stream_modulation_txt.lin", time),
       Linear(model, "double_stream_modulation_img.lin", time), singles.cos, singles.sin});
  HostTensor vectors = Linear(model, "single_stream_modulation.lin", time);
  vectors.shape = {3, config.width};
  singles.shift = Rows(vectors, 0, 1);
  singles.scale = Rows(vectors, 1, 1);
  singles.gate = Rows(vectors, 2, 1);
  for (int64_t i = 0; i < config.single_blocks; ++i) {
    const std::string prefix = absl::StrCat("single_blocks.", i, ".");
    singles.blocks.push_back(
        {model.weights.at(prefix + "linear1"), model.weights.at(prefix + "linear2"),
         model.norms.at(prefix + "norm.query_norm"), model.norms.at(prefix + "norm.key_norm")});
  }

  const HostTensor generated = Rows(Shaped(h.shape, reference::SingleBlocks(singles)),
                                    prompt.text.shape[0], latents.shape[0]);
  const HostTensor last = Linear(model, "final_layer.adaLN_modulation.1", time);
  const HostTensor out =
      Linear(model, "final_layer.linear", Modulate(generated, last, 0, config.eps));
  return Tabulate(out.shape[0], config.latent_channels,
                  [&](int64_t t, int64_t c) { return At(out, t, c); });
}

}  // namespace ternd::test
