#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "server/models/transformer.h"

// What the transformer takes that depends on no weight, and so is computed on the host.
namespace ternd {

// An image's size in tokens.
struct TokenGrid {
  int64_t tokens() const { return rows * columns; }

  int64_t rows, columns;
};

// Each [tokens, head_dim / 2].
struct RotaryTables {
  std::vector<float> cos, sin;
};

// For the text's tokens and then each image's, row by row. The generated image is the first.
RotaryTables MakeRotaryTables(const TransformerConfig& config, int64_t text_tokens,
                              absl::Span<const TokenGrid> images);

// A row for each noise level or guidance scale: `channels / 2` cosines, as many sines, and zeros up
// to `row_size`.
std::vector<float> Sinusoids(absl::Span<const double> levels, int64_t channels, int64_t row_size);

// The noise level before each step, and 0 after the last. Larger images stay noisy for longer.
std::vector<double> Schedule(int64_t steps, int64_t image_tokens);

}  // namespace ternd
