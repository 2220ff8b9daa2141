#include "tests/reference/synthetic.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <utility>

namespace ternd::reference {
namespace {

constexpr float kTurn = 2 * std::numbers::pi_v<float>;

// The 81 bytes in which no code is 3.
constexpr auto kTernaryBytes = [] {
  std::array<uint8_t, 81> bytes{};
  for (int i = 0; i < 81; ++i) {
    bytes[i] = static_cast<uint8_t>(i % 3 | i / 3 % 3 << 2 | i / 9 % 3 << 4 | i / 27 << 6);
  }
  return bytes;
}();

void FillRow(Random random, absl::Span<TernaryBlock> row) {
  const float unit = 1 / std::sqrt(static_cast<float>(row.size()) * TernaryBlock::kWeights * 2 / 3);
  const float row_exponent = 0.2F * random.Normal();
  for (TernaryBlock& block : row) {
    block.scale_f16 = F16Bits(unit * std::exp(row_exponent + 0.25F * random.Normal()));
    for (size_t first = 0; first < sizeof(block.codes); first += 4) {
      const uint64_t bits = random.Bits();
      for (size_t i = 0; i < 4; ++i) {
        block.codes[first + i] = kTernaryBytes[((bits >> (16 * i)) & 0xffff) * 81 >> 16];
      }
    }
  }
}

std::shared_ptr<const HostWeight> Share(const WeightType& type, std::vector<uint8_t> bytes) {
  return std::make_shared<const HostWeight>(HostWeight::Make(type, std::move(bytes)).value());
}

std::vector<int64_t> DistinctChannels(Random& random, int64_t width, int64_t count) {
  std::vector<int64_t> channels(width);
  std::iota(channels.begin(), channels.end(), 0);
  for (int64_t i = 0; i < count; ++i)
    std::swap(channels[i], channels[random.Between(i, width - 1)]);
  channels.resize(count);
  return channels;
}

HostTensor RandomStream(Random& random, int64_t tokens, int64_t width, Family family) {
  HostTensor h = NormalTensor(random, {tokens, width});
  if (family == Family::kPlain) return h;
  const HostTensor log_size = NormalTensor(random, {width}, 0, 0.5F);
  const HostTensor offset = NormalTensor(random, {width}, 0, 0.5F);
  const std::vector<int64_t> outliers =
      DistinctChannels(random, width, family == Family::kMassive ? 3 : 12);
  for (int64_t t = 0; t < tokens; ++t) {
    const absl::Span<float> row = absl::MakeSpan(h.values).subspan(t * width, width);
    for (int64_t c = 0; c < width; ++c) {
      row[c] = row[c] * std::exp(log_size.values[c]) + offset.values[c];
    }
    if (family == Family::kLoud) {
      for (const int64_t c : outliers) row[c] *= 30;
    } else if (family == Family::kMassive) {
      for (float& value : row) value *= 30;
      for (const int64_t c : outliers) row[c] = 1200 * (1 + 0.2F * random.Normal());
      if (t < 16) row[outliers[0]] = 41000;
    }
  }
  return h;
}

}  // namespace

uint64_t Random::Bits() {
  uint64_t bits = state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

int64_t Random::Between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(Bits() % static_cast<uint64_t>(high - low + 1));
}

float Random::Uniform() { return static_cast<float>((Bits() >> 40) + 1) * 0x1p-24F; }

float Random::Normal() {
  const float radius = std::sqrt(-2 * std::log(Uniform()));
  return radius * std::cos(kTurn * Uniform());
}

HostTensor NormalTensor(Random& random, std::vector<int64_t> shape, float mean, float deviation) {
  std::vector<float> values(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  for (float& value : values) value = mean + deviation * random.Normal();
  return {DType::kF32, std::move(shape), std::move(values)};
}

std::shared_ptr<const HostWeight> RandomWeight(Random& random, int64_t rows, int64_t columns) {
  const WeightType type = WeightType::Make(WeightFormat::kTq2_0_g128, {rows, columns}).value();
  std::vector<uint8_t> bytes(type.bytes());
  auto* const blocks = reinterpret_cast<TernaryBlock*>(bytes.data());
  const int64_t groups = columns / TernaryBlock::kWeights;
  std::vector<uint64_t> seeds(rows);
  std::ranges::generate(seeds, [&] { return random.Bits(); });
#pragma omp parallel for if (rows * columns > (1 << 24))
  for (int64_t row = 0; row < rows; ++row) {
    FillRow(Random(seeds[row]), absl::MakeSpan(blocks + row * groups, groups));
  }
  return Share(type, std::move(bytes));
}

std::shared_ptr<const HostWeight> EditWeight(
    const HostWeight& weight,
    absl::FunctionRef<void(int64_t row, int64_t group, TernaryBlock& block)> edit) {
  std::vector<uint8_t> bytes(weight.bytes().begin(), weight.bytes().end());
  auto* const blocks = reinterpret_cast<TernaryBlock*>(bytes.data());
  const int64_t groups = weight.type().columns() / TernaryBlock::kWeights;
  for (int64_t i = 0; i < std::ssize(weight.blocks()); ++i) edit(i / groups, i % groups, blocks[i]);
  return Share(weight.type(), std::move(bytes));
}

std::string_view Name(Family family) {
  constexpr std::array<std::string_view, 4> kNames = {"plain", "uneven", "loud", "massive"};
  return kNames[static_cast<size_t>(family)];
}

StackInputs RandomStack(Random& random, const StackShape& shape, Family family) {
  const int64_t width = shape.width();
  const bool plain = family == Family::kPlain;
  auto norm = [&] {
    return NormalTensor(random, {shape.head_dim}, plain ? 1.3F : 1.8F, plain ? 0 : 0.3F);
  };
  StackInputs in{.num_heads = shape.num_heads};
  for (int64_t i = 0; i < shape.blocks; ++i) {
    in.blocks.push_back({RandomWeight(random, 3 * width + 2 * shape.mlp_width, width),
                         RandomWeight(random, width, width + shape.mlp_width), norm(), norm()});
  }
  const float gate_size = (plain ? 0.3F : 0.6F) * (family == Family::kMassive ? 30.0F : 1.0F);
  in.shift = NormalTensor(random, {width}, 0, 0.3F);
  in.scale = NormalTensor(random, {width}, 0, 0.3F);
  in.gate = NormalTensor(random, {width}, 0, gate_size);
  in.h = RandomStream(random, shape.tokens, width, family);
  in.cos = in.sin = {DType::kF32, {shape.tokens, shape.head_dim / 2}};
  for (int64_t i = 0; i < shape.tokens * shape.head_dim / 2; ++i) {
    const float angle = kTurn * random.Uniform();
    in.cos.values.push_back(std::cos(angle));
    in.sin.values.push_back(std::sin(angle));
  }
  return in;
}

}  // namespace ternd::reference
