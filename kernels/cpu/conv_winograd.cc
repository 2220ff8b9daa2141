#include "kernels/cpu/conv_winograd.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "absl/status/status_macros.h"
#include "kernels/cpu/conv_ends.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/strips.h"
#include "kernels/cpu/simd/winograd.h"
#include "kernels/cpu/split.h"

namespace ternd::cpu::winograd {
namespace {

// One step serves all of a point's channels, so the error grows with their number.
constexpr int64_t kMostInputs = 1024;

constexpr int64_t kSlotTiles = 8;
constexpr int64_t kMostTiles = 64;
constexpr int64_t kBandStrips = 2;

// For each strip of outputs and each point: the strip's words, and then its steps.
struct FilterLayout {
  explicit FilterLayout(const Convolution& convolution)
      : words(PointWords(convolution.inputs)), strips(CeilDiv(convolution.outputs, kStripWidth)) {}

  // In words from the start.
  int64_t Strip(int64_t strip, int64_t point) const {
    return (strip * kPoints + point) * words * kStripWidth;
  }
  int64_t Steps(int64_t strip, int64_t point) const {
    return Strip(strips, 0) + (point * strips + strip) * kStripWidth;
  }
  int64_t size() const { return Steps(0, kPoints); }

  int64_t words, strips;
};

// The tiles of a result, numbered row by row. Each plane of a batch or a depth has its own.
class Tiles {
 public:
  explicit Tiles(const Image& out)
      : out_(out),
        rows_(CeilDiv(out.height(), kTileSide)),
        columns_(CeilDiv(out.width(), kTileSide)) {}

  // Of a tile's first pixel.
  struct Corner {
    int64_t plane, y, x;
  };

  int64_t count() const { return out_.batch * out_.size[0] * rows_ * columns_; }

  Corner CornerOf(int64_t tile) const {
    return {tile / columns_ / rows_, tile / columns_ % rows_ * kTileSide,
            tile % columns_ * kTileSide};
  }

  // As PixelSums::pixels.
  std::array<int64_t, kTileSide * kTileSide> PixelsOf(int64_t tile) const {
    const auto [plane, top, left] = CornerOf(tile);
    std::array<int64_t, kTileSide * kTileSide> pixels;
    for (int i = 0; i < std::ssize(pixels); ++i) {
      const int64_t y = top + i / kTileSide, x = left + i % kTileSide;
      const bool inside = y < out_.height() && x < out_.width();
      pixels[i] = inside ? (plane * out_.height() + y) * out_.width() + x : -1;
    }
    return pixels;
  }

 private:
  Image out_;
  int64_t rows_, columns_;
};

// A task transforms a block of tiles, and then takes it through the outputs a band at a time.
class Convolver {
 public:
  Convolver(Context& context, const ConvStep& step, const std::byte* filter)
      : context_(context),
        step_(step),
        in_(step.in),
        filter_(reinterpret_cast<const Word*>(filter)),
        layout_(step.convolution),
        tiles_(step.out),
        blocks_(SplitTiles()),
        bands_{layout_.strips, kBandStrips} {}

  absl::StatusOr<bool> Run() {
    const Workspace::Scope scope(context_.workspace);
    ABSL_ASSIGN_OR_RETURN(activation_, ActivationOf(context_, step_));
    ABSL_ASSIGN_OR_RETURN(const ConvFinisher finisher,
                          ConvFinisher::Make(context_, step_, CeilDiv(tiles_.count(), kSlotTiles)));
    ABSL_ASSIGN_OR_RETURN(scratch_, context_.NewScratch<float>(TransformScratch(in_.channels)));
    ABSL_ASSIGN_OR_RETURN(words_, context_.NewScratch<Word>(kPoints * point_stride_));
    ABSL_ASSIGN_OR_RETURN(steps_, context_.NewScratch<float>(kPoints * blocks_.part));
    ABSL_ASSIGN_OR_RETURN(sums_, context_.NewScratch<float>(blocks_.part * sums_stride_));

    std::atomic<bool> in_range = true;
    context_.pool.ForEach(blocks_.parts(), [&](int64_t block, int thread) {
      if (!TransformBlock(block, thread)) in_range = false;
      for (int64_t band = 0; band < bands_.parts(); ++band) {
        MultiplyBand(block, band, thread);
        FinishBand(block, band, finisher, thread);
      }
    });
    finisher.StoreMoments();
    return in_range.load();
  }

 private:
  // Blocks of whole slots, which are also whole groups of the vector kernels' rows.
  Split SplitTiles() const {
    const int threads = context_.pool.threads();
    const int64_t blocks = RoundUp(CeilDiv(tiles_.count(), kMostTiles), threads);
    return {tiles_.count(), RoundUp(CeilDiv(tiles_.count(), blocks), kSlotTiles)};
  }

  SeenRows RowsSeenFrom(const Tiles::Corner& corner) const {
    const Convolution& convolution = step_.convolution;
    const int64_t repeats = convolution.upsample ? 2 : 1;
    SeenRows seen{{},         in_.dtype, repeats * in_.width(), in_.channels, convolution.upsample,
                  activation_};
    for (int i = 0; i < kSeenSide; ++i) {
      const int64_t y = corner.y + i - convolution.axes[1].padding;
      if (y < 0 || y >= repeats * in_.height()) continue;
      seen.rows[i] = in_.AsMatrix().At((corner.plane * in_.height() + y / repeats) * in_.width());
    }
    return seen;
  }

  bool TransformBlock(int64_t block, int thread) const {
    // The product computes some spare rows, which stale subnormal steps would slow down.
    std::fill_n(steps_[thread], kPoints * blocks_.part, 0.0F);
    bool in_range = true;
    SeenRows seen{};
    for (int64_t i = 0; i < blocks_.Count(block); ++i) {
      const Tiles::Corner corner = tiles_.CornerOf(blocks_.First(block) + i);
      const bool continues = i > 0 && corner.x > 0;
      if (!continues) seen = RowsSeenFrom(corner);
      in_range &= TransformTile(
          seen, corner.x - step_.convolution.axes[2].padding, continues, scratch_[thread],
          {words_[thread] + i * row_stride_, point_stride_, steps_[thread] + i, blocks_.part});
    }
    return in_range;
  }

  void MultiplyBand(int64_t block, int64_t band, int thread) const {
    const int64_t first = bands_.First(band);
    const auto count = static_cast<size_t>(bands_.Count(band));
    for (int point = 0; point < kPoints; ++point) {
      std::array<const Word*, kBandStrips> strips, next;
      for (size_t i = 0; i < count; ++i) {
        strips[i] = filter_ + layout_.Strip(first + i, point);
        next[i] = filter_ + layout_.Strip(first + i, (point + 1) % kPoints);
      }
      Multiply(
          {.encoding = Encoding::kInt16,
           .rows = blocks_.Count(block),
           .words = layout_.words,
           .a = words_[thread] + point * point_stride_,
           .a_stride = row_stride_,
           .strips = {strips.data(), count},
           .c = sums_[thread] + point * count * kStripWidth,
           .c_stride = sums_stride_,
           .row_steps = steps_[thread] + point * blocks_.part,
           .column_steps = reinterpret_cast<const float*>(filter_ + layout_.Steps(first, point)),
           .next_strips = {next.data(), count}});
    }
  }

  void FinishBand(int64_t block, int64_t band, const ConvFinisher& finisher, int thread) const {
    const int64_t first = bands_.First(band) * kStripWidth;
    const int64_t width = bands_.Count(band) * kStripWidth;
    alignas(64) float values[kTileSide * kTileSide * kBandStrips * kStripWidth];
    for (int64_t i = 0; i < blocks_.Count(block); ++i) {
      const int64_t tile = blocks_.First(block) + i;
      const auto pixels = tiles_.PixelsOf(tile);
      const PixelSums sums{values, width, first, std::min(width, step_.out.channels - first),
                           pixels};
      finisher.Prefetch(sums);
      TransformSums(sums_[thread] + i * sums_stride_, width, values);
      finisher.Finish(sums, tile / kSlotTiles);
    }
  }

  Context& context_;
  const ConvStep& step_;
  const Image& in_;
  const Word* filter_;
  FilterLayout layout_;
  Tiles tiles_;
  Split blocks_, bands_;  // Of tiles, and of strips.
  int64_t row_stride_ = layout_.words;
  int64_t point_stride_ = blocks_.part * row_stride_ + kLineWords;
  int64_t sums_stride_ = kPoints * bands_.part * kStripWidth + kLineWords;
  Activation activation_;
  PerThread<Word> words_{};   // [point][tile][word]
  PerThread<float> steps_{};  // [point][tile]
  PerThread<float> sums_{};   // [tile][point][output]
  PerThread<float> scratch_{};
};

}  // namespace

bool Takes(const Convolution& convolution) {
  auto has_three_taps = [](const ConvAxis& axis) {
    return axis == ConvAxis{.kernel = 3, .padding = axis.padding};
  };
  const auto& [depth, height, width] = convolution.axes;
  return depth == ConvAxis{} && has_three_taps(height) && has_three_taps(width) &&
         convolution.groups == 1 && convolution.inputs % kChannelMultiple == 0 &&
         convolution.inputs <= kMostInputs;
}

bool RepaysPacking(const Image& out) {
  constexpr int64_t kFewestTiles = 16;
  const int64_t tiles = Tiles(out).count();
  return tiles >= kFewestTiles && 2 * out.pixels() > tiles * kTileSide * kTileSide;
}

int64_t FilterBytes(const Convolution& convolution) {
  return FilterLayout(convolution).size() * static_cast<int64_t>(sizeof(Word));
}

absl::StatusOr<bool> PackFilter(Context& context, const Convolution& convolution,
                                const Matrix& weight, std::byte* filter) {
  const FilterLayout layout(convolution);
  Word* const words = reinterpret_cast<Word*>(filter);
  const int64_t point_stride = kStripWidth * layout.words + kLineWords;
  const Workspace::Scope scope(context.workspace);
  ABSL_ASSIGN_OR_RETURN(const auto taps, context.NewScratch<float>(weight.columns));
  ABSL_ASSIGN_OR_RETURN(const auto scratch,
                        context.NewScratch<float>(TransformScratch(convolution.inputs)));
  ABSL_ASSIGN_OR_RETURN(const auto rows, context.NewScratch<Word>(kPoints * point_stride));

  std::atomic<bool> in_range = true;
  context.pool.ForEach(layout.strips, [&](int64_t strip, int thread) {
    for (int64_t i = 0; i < kStripWidth; ++i) {
      if (const int64_t output = strip * kStripWidth + i; output < weight.rows) {
        Widen(weight.At(output), weight.dtype, weight.columns, taps[thread]);
      } else {
        std::fill_n(taps[thread], weight.columns, 0.0F);
      }
      const Points points{rows[thread] + i * layout.words, point_stride,
                          reinterpret_cast<float*>(words + layout.Steps(strip, 0)) + i,
                          layout.strips * kStripWidth};
      if (!TransformKernel(taps[thread], convolution.inputs, scratch[thread], points))
        in_range = false;
    }
    for (int point = 0; point < kPoints; ++point) {
      TransposeToStrip(rows[thread] + point * point_stride, layout.words,
                       words + layout.Strip(strip, point));
    }
  });
  return in_range.load();
}

absl::StatusOr<bool> Convolve(Context& context, const ConvStep& step, const std::byte* filter) {
  return Convolver(context, step, filter).Run();
}

}  // namespace ternd::cpu::winograd
