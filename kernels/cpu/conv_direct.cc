#include "kernels/cpu/conv_direct.h"

#include <algorithm>
#include <array>
#include <functional>

#include "absl/status/status_macros.h"
#include "kernels/cpu/conv_ends.h"
#include "kernels/cpu/conv_gather.h"
#include "kernels/cpu/simd/quantize.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/strips.h"
#include "kernels/cpu/split.h"

namespace ternd::cpu::direct {
namespace {

// A task's sums, one chunk of its pixels and one of its filter fit an L2 cache of 1 MiB.
constexpr int64_t kMostPixels = 256;
constexpr int64_t kBandStrips = 8;
constexpr int64_t kMostChunkWords = 256;

// The extra cache line spreads neighbouring pixels over the sets of the cache.
constexpr int64_t kRowStride = kMostChunkWords + kLineWords;
constexpr int64_t kSumsStride = kBandStrips * kStripWidth + kLineWords;

constexpr int64_t kPhases = 4;

// INT16 multiplies twice as fast as F32, but must first round what it has gathered.
Encoding EncodingFor(const Convolution& convolution, DType dtype) {
  if (dtype == DType::kBF16) return Encoding::kBf16;
  const bool repays = convolution.outputs / convolution.groups > 2 * kStripWidth &&
                      convolution.weights_per_output() >= 4 * kLineWords;
  return repays ? Encoding::kInt16 : Encoding::kF32;
}

// A convolution is one product for each of its parts: its groups, or its phases if it upsamples.
// The filter has the strips of each part in turn, and then for kInt16 the steps of each chunk.
struct FilterLayout {
  FilterLayout(const Convolution& convolution, DType dtype)
      : encoding(EncodingFor(convolution, dtype)),
        parts(convolution.upsample ? kPhases : convolution.groups),
        outputs(convolution.outputs / convolution.groups),
        strips(CeilDiv(outputs, kStripWidth)),
        depth(convolution.upsample ? 4 * convolution.inputs : convolution.weights_per_output()),
        words(RoundUp(CeilDiv(depth, ValuesPerWord(encoding)), kLineWords)),
        chunks{words, RoundUp(CeilDiv(words, CeilDiv(words, kMostChunkWords)), kLineWords)} {}

  // In words from the start.
  int64_t Strip(int64_t part, int64_t strip) const {
    return (part * strips + strip) * words * kStripWidth;
  }
  int64_t Steps(int64_t chunk, int64_t part, int64_t strip) const {
    return Strip(parts, 0) + ((chunk * parts + part) * strips + strip) * kStripWidth;
  }
  int64_t size() const { return Steps(chunks.parts(), 0, 0); }

  Encoding encoding;
  int64_t parts;
  int64_t outputs, strips;  // Of a part.
  int64_t depth, words;     // Of the summed axis, in values and padded.
  Split chunks;             // Of words.
};

// Adds one output's [3][3][inputs] to the [2][2][inputs] of a phase.
void FoldTaps(const float* taps, int64_t inputs, int phase, float* folded) {
  for (int tap = 0; tap < 9; ++tap) {
    float* const to =
        folded + (2 * FoldedTap(phase / 2, tap / 3) + FoldedTap(phase % 2, tap % 3)) * inputs;
    std::transform(to, to + inputs, taps + tap * inputs, to, std::plus<>());
  }
}

// A task is a block of pixels by a band of one part's outputs.
class Convolver {
 public:
  Convolver(Context& context, const ConvStep& step, DType dtype, const std::byte* filter)
      : context_(context),
        step_(step),
        dtype_(dtype),
        filter_(reinterpret_cast<const Word*>(filter)),
        layout_(step.convolution, dtype),
        phases_(step.convolution.upsample ? kPhases : 1),
        bands_{layout_.strips, CeilDiv(layout_.strips, CeilDiv(layout_.strips, kBandStrips))},
        chunks_(layout_.chunks),
        blocks_(SplitPixels()) {}

  absl::Status Run() {
    const Workspace::Scope scope(context_.workspace);
    ABSL_ASSIGN_OR_RETURN(const Activation activation, ActivationOf(context_, step_));
    ABSL_ASSIGN_OR_RETURN(in_, Activated(context_, step_.in, activation));
    ABSL_ASSIGN_OR_RETURN(const ConvFinisher finisher,
                          ConvFinisher::Make(context_, step_, blocks_.parts() * phases_));
    ABSL_ASSIGN_OR_RETURN(rows_, context_.NewScratch<Word>(blocks_.part * kRowStride));
    ABSL_ASSIGN_OR_RETURN(sums_, context_.NewScratch<float>(blocks_.part * kSumsStride));
    const int64_t jobs = layout_.parts * bands_.parts();
    context_.pool.ForEach(blocks_.parts() * jobs, [&](int64_t task, int thread) {
      const Task which{task / jobs, task % jobs / bands_.parts(), task % bands_.parts()};
      Sum(which, thread);
      Finish(which, finisher, thread);
    });
    finisher.StoreMoments();
    return absl::OkStatus();
  }

 private:
  struct Task {
    int64_t block, part, band;
  };

  Split SplitPixels() const {
    const int64_t pixels = step_.out.pixels() / phases_;
    // A block is a slot of the finisher's, which must not depend on the threads.
    if (step_.out_moments.groups > 0) return {pixels, kMostPixels};
    return SplitRows(pixels, kMostPixels, layout_.parts * bands_.parts(), context_.pool.threads());
  }

  // Fills the thread's rows with a chunk of the unfolded image, and for kInt16 their `steps`.
  // Kernels compute some spare rows, which stale subnormal values would slow down.
  void Gather(const Gatherer& gatherer, absl::Span<const Gatherer::Origin> origins, int64_t chunk,
              int thread, float* steps) const {
    const int per_word = ValuesPerWord(layout_.encoding);
    const int64_t first = chunks_.First(chunk) * per_word,
                  columns = chunks_.Count(chunk) * per_word;
    if (layout_.encoding != Encoding::kInt16 && in_.dtype == dtype_) {
      gatherer.Gather(origins, first,
                      {reinterpret_cast<std::byte*>(rows_[thread]), dtype_,
                       RoundUp(std::ssize(origins), kRowMultiple), columns, kRowStride * per_word});
      return;
    }
    for (int64_t row = std::ssize(origins); row % kRowMultiple != 0; ++row) {
      std::fill_n(rows_[thread] + row * kRowStride, chunks_.Count(chunk), 0);
    }
    constexpr int64_t kRowsAtOnce = 8;
    alignas(64) float gathered[kRowsAtOnce * Gatherer::kMostColumns], wide[Gatherer::kMostColumns];
    const Split runs{std::ssize(origins), kRowsAtOnce};
    for (int64_t run = 0; run < runs.parts(); ++run) {
      const Matrix piece{reinterpret_cast<std::byte*>(gathered), in_.dtype, runs.Count(run),
                         columns, columns};
      gatherer.Gather(origins.subspan(runs.First(run), piece.rows), first, piece);
      for (int64_t i = 0, row = runs.First(run); i < piece.rows; ++i, ++row) {
        Word* const to = rows_[thread] + row * kRowStride;
        const bool rounds = layout_.encoding == Encoding::kInt16;
        Widen(piece.At(i), piece.dtype, columns, rounds ? wide : reinterpret_cast<float*>(to));
        if (rounds) steps[row] = QuantizeToInt16(wide, columns, to);
      }
    }
  }

  void Sum(const Task& task, int thread) const {
    const Gatherer gatherer(step_.convolution, in_, task.part);
    std::array<Gatherer::Origin, kMostPixels> all_origins;
    const absl::Span<Gatherer::Origin> origins(all_origins.data(), blocks_.Count(task.block));
    gatherer.FindOrigins(blocks_.First(task.block), origins);

    std::array<float, kMostPixels> steps{};
    const auto count = static_cast<size_t>(bands_.Count(task.band));
    for (int64_t chunk = 0; chunk < chunks_.parts(); ++chunk) {
      const int64_t first = chunks_.First(chunk);
      const int64_t words = chunks_.Count(chunk);
      Gather(gatherer, origins, chunk, thread, steps.data());
      std::array<const Word*, kBandStrips> strips, next;
      for (size_t i = 0; i < count; ++i) {
        strips[i] =
            filter_ + layout_.Strip(task.part, bands_.First(task.band) + i) + first * kStripWidth;
        next[i] = strips[i] + words * kStripWidth;
      }
      Multiply({.encoding = layout_.encoding,
                .rows = std::ssize(origins),
                // F32 runs on vectors, which need not multiply the padding.
                .words = layout_.encoding == Encoding::kF32 ? std::min(words, layout_.depth - first)
                                                            : words,
                .a = rows_[thread],
                .a_stride = kRowStride,
                .strips = {strips.data(), count},
                .c = sums_[thread],
                .c_stride = kSumsStride,
                .accumulate = chunk > 0,
                .row_steps = steps.data(),
                .column_steps = reinterpret_cast<const float*>(
                    filter_ + layout_.Steps(chunk, task.part, bands_.First(task.band))),
                .next_strips = {next.data(), chunk + 1 < chunks_.parts() ? count : 0}});
    }
  }

  // The place in the result of one of a part's pixels.
  int64_t PlaceOf(int64_t pixel, int64_t part) const {
    if (phases_ == 1) return pixel;
    const int64_t width = in_.width();
    return (2 * (pixel / width) + part / 2) * 2 * width + 2 * (pixel % width) + part % 2;
  }

  void Finish(const Task& task, const ConvFinisher& finisher, int thread) const {
    const int64_t first = bands_.First(task.band) * kStripWidth;
    const int64_t channels = std::min(bands_.part * kStripWidth, layout_.outputs - first);
    const int64_t group = phases_ == 1 ? task.part : 0;
    std::array<int64_t, kMostPixels> places;
    const Split runs{blocks_.Count(task.block), 8};
    for (int64_t i = 0; i < runs.size; ++i)
      places[i] = PlaceOf(blocks_.First(task.block) + i, task.part);
    auto sums_of = [&](int64_t run) {
      return PixelSums{sums_[thread] + runs.First(run) * kSumsStride, kSumsStride,
                       group * layout_.outputs + first, channels,
                       absl::MakeConstSpan(&places[runs.First(run)], runs.Count(run))};
    };
    for (int64_t run = 0; run < runs.parts(); ++run) {
      if (run + 1 < runs.parts()) finisher.Prefetch(sums_of(run + 1));
      finisher.Finish(sums_of(run), task.block * phases_ + task.part % phases_);
    }
  }

  Context& context_;
  const ConvStep& step_;
  DType dtype_;
  const Word* filter_;
  FilterLayout layout_;
  int64_t phases_;
  Split bands_, chunks_, blocks_;  // Of strips, words and pixels.
  Image in_;
  PerThread<Word> rows_{};
  PerThread<float> sums_{};
};

}  // namespace

int64_t FilterBytes(const Convolution& convolution, DType dtype) {
  return FilterLayout(convolution, dtype).size() * static_cast<int64_t>(sizeof(Word));
}

absl::Status PackFilter(Context& context, const Convolution& convolution, const Matrix& weight,
                        DType dtype, std::byte* filter) {
  const FilterLayout layout(convolution, dtype);
  const Workspace::Scope scope(context.workspace);
  ABSL_ASSIGN_OR_RETURN(const auto taps, context.NewScratch<float>(weight.columns));
  const int64_t padded = layout.words * ValuesPerWord(layout.encoding);
  ABSL_ASSIGN_OR_RETURN(const auto scratch, context.NewScratch<float>(padded));
  ABSL_ASSIGN_OR_RETURN(const auto rows, context.NewScratch<Word>(kStripWidth * layout.words));
  context.pool.ForEach(layout.parts * layout.strips, [&](int64_t task, int thread) {
    const int64_t part = task / layout.strips;
    const int64_t strip = task % layout.strips;
    const int64_t first = (convolution.upsample ? 0 : part * layout.outputs) + strip * kStripWidth;
    float* const values = scratch[thread];
    for (int64_t i = 0; i < kStripWidth; ++i) {
      const bool exists = i < Split{layout.outputs, kStripWidth}.Count(strip);
      const int64_t copied = exists && !convolution.upsample ? layout.depth : 0;
      std::fill(values + copied, values + padded, 0.0F);
      if (exists) {
        Widen(weight.At(first + i), weight.dtype, weight.columns,
              convolution.upsample ? taps[thread] : values);
        if (convolution.upsample) FoldTaps(taps[thread], convolution.inputs, part, values);
      }
      Word* const row = rows[thread] + i * layout.words;
      if (layout.encoding != Encoding::kInt16) {
        Narrow(values, padded, dtype, reinterpret_cast<std::byte*>(row));
        continue;
      }
      for (int64_t chunk = 0; chunk < layout.chunks.parts(); ++chunk) {
        const int64_t word = layout.chunks.First(chunk);
        reinterpret_cast<float*>(filter)[layout.Steps(chunk, part, strip) + i] =
            QuantizeToInt16(values + 2 * word, 2 * layout.chunks.Count(chunk), row + word);
      }
    }
    TransposeToStrip(rows[thread], layout.words,
                     reinterpret_cast<Word*>(filter) + layout.Strip(part, strip));
  });
  return absl::OkStatus();
}

absl::Status Convolve(Context& context, const ConvStep& step, DType dtype,
                      const std::byte* filter) {
  return Convolver(context, step, dtype, filter).Run();
}

}  // namespace ternd::cpu::direct
