#include "server/models/embeddings.h"

#include <array>
#include <cmath>

namespace ternd {
namespace {

// One axis's part of a row of the tables. Tokens share coordinates, so each is computed once.
class RotaryAxis {
 public:
  RotaryAxis(int64_t channels, double theta) : frequencies_(channels / 2) {
    for (size_t j = 0; j < frequencies_.size(); ++j) {
      frequencies_[j] = std::pow(theta, -static_cast<double>(j) / frequencies_.size());
    }
  }

  void Append(int64_t coordinate, RotaryTables& tables) {
    for (; known_ <= coordinate; ++known_) {
      for (const double frequency : frequencies_) {
        rows_.cos.push_back(static_cast<float>(std::cos(known_ * frequency)));
        rows_.sin.push_back(static_cast<float>(std::sin(known_ * frequency)));
      }
    }
    auto append = [&](const std::vector<float>& from, std::vector<float>& to) {
      const auto row = from.begin() + coordinate * std::ssize(frequencies_);
      to.insert(to.end(), row, row + std::ssize(frequencies_));
    };
    append(rows_.cos, tables.cos);
    append(rows_.sin, tables.sin);
  }

 private:
  std::vector<double> frequencies_;
  RotaryTables rows_;  // For the coordinates below `known_`.
  int64_t known_ = 0;
};

}  // namespace

RotaryTables MakeRotaryTables(const TransformerConfig& config, int64_t text_tokens,
                              absl::Span<const TokenGrid> images) {
  constexpr int64_t kImageSpacing = 10;
  std::vector<RotaryAxis> axes;
  axes.reserve(config.rope_axes.size());
  for (const int64_t channels : config.rope_axes) axes.emplace_back(channels, config.rope_theta);

  int64_t tokens = text_tokens;
  for (const TokenGrid& image : images) tokens += image.tokens();
  RotaryTables tables;
  tables.cos.reserve(tokens * config.head_dim / 2);
  tables.sin.reserve(tokens * config.head_dim / 2);
  auto add_token = [&](const std::array<int64_t, 4>& position) {
    for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis].Append(position[axis], tables);
  };
  for (int64_t word = 0; word < text_tokens; ++word) add_token({0, 0, 0, word});
  for (int64_t i = 0; i < std::ssize(images); ++i) {
    for (int64_t y = 0; y < images[i].rows; ++y) {
      for (int64_t x = 0; x < images[i].columns; ++x) add_token({i * kImageSpacing, y, x, 0});
    }
  }
  return tables;
}

std::vector<float> Sinusoids(absl::Span<const double> levels, int64_t channels, int64_t row_size) {
  constexpr double kTimesteps = 1000;
  constexpr double kLongestPeriod = 10000;
  const int64_t half = channels / 2;
  std::vector<float> rows(levels.size() * row_size);
  for (int64_t i = 0; i < half; ++i) {
    const double frequency = kTimesteps * std::pow(kLongestPeriod, -static_cast<double>(i) / half);
    for (size_t row = 0; row < levels.size(); ++row) {
      rows[row * row_size + i] = static_cast<float>(std::cos(levels[row] * frequency));
      rows[row * row_size + half + i] = static_cast<float>(std::sin(levels[row] * frequency));
    }
  }
  return rows;
}

std::vector<double> Schedule(int64_t steps, int64_t image_tokens) {
  // The reference's fits at 10 and 200 steps, and the size from which it uses only the second.
  const double shift_at_10 = 8.73809524e-05 * image_tokens + 1.89833333;
  const double shift_at_200 = 0.00016927 * image_tokens + 0.45666666;
  const double shift = image_tokens > 4300
                           ? shift_at_200
                           : shift_at_200 + (steps - 200) * (shift_at_200 - shift_at_10) / 190;
  std::vector<double> sigmas(steps + 1);
  for (int64_t i = 0; i < steps; ++i) {
    const double odds_of_signal = static_cast<double>(i) / (steps - i);
    sigmas[i] = 1 / (1 + odds_of_signal * std::exp(-shift));
  }
  return sigmas;
}

}  // namespace ternd
