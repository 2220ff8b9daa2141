#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/portable.h"
#include "kernels/core/types.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/pixels.h"

// Winograd's transforms for a 3x3 kernel. A tile of 4x4 outputs sees 6x6 inputs. Those and the
// kernel are each evaluated at 36 points, where one product takes the place of four.
namespace ternd::cpu {

inline constexpr int kTileSide = 4;
inline constexpr int kSeenSide = kTileSide + 2;
inline constexpr int kPoints = kSeenSide * kSeenSide;

// Input channels are a multiple of this.
inline constexpr int64_t kChannelMultiple = 16;

// The channels of one point in kInt16, with zeros to fill the last cache line.
constexpr int64_t PointWords(int64_t channels) { return RoundUp(channels / 2, kLineWords); }

// The size of the scratch memory of the first two transforms.
constexpr int64_t TransformScratch(int64_t channels) {
  return (kPoints + 2 * kSeenSide) * (2 * PointWords(channels) + kLineWords);
}

// Where a transform puts its points: each has PointWords() words, and a step.
struct Points {
  Word* words;
  int64_t word_stride;
  float* steps;
  int64_t step_stride;
};

// What a row of tiles sees of an image.
struct SeenRows {
  const std::byte* rows[kSeenSide];  // Null in the padding.
  DType dtype;
  int64_t width, channels;
  bool doubled;  // Each stored pixel counts twice along the row, and in `width`.
  Activation activation;
};

// These two return false if a value was not finite, or too far from 1 to be encoded accurately.

// `taps` is one output's [3][3][channels].
bool TransformKernel(const float* taps, int64_t channels, float* scratch, const Points& points);

// The tile that sees the columns from `first`. If it `continues` the previous call's, by lying
// just to its right, what they share comes from `scratch`.
bool TransformTile(const SeenRows& seen, int64_t first, bool continues, float* scratch,
                   const Points& points);

// From sums [kPoints][outputs] to pixels [kTileSide][kTileSide][outputs]. `outputs` is a multiple
// of kStripWidth.
void TransformSums(const float* sums, int64_t outputs, float* pixels);

}  // namespace ternd::cpu
