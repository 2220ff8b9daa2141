#include "kernels/cpu/project.h"

#include <algorithm>
#include <array>
#include <utility>
#include <variant>

#include "absl/container/inlined_vector.h"
#include "absl/status/status_macros.h"
#include "kernels/cpu/epilogues.h"
#include "kernels/cpu/operand.h"
#include "kernels/cpu/simd/prefetcher.h"
#include "kernels/cpu/simd/quantize.h"
#include "kernels/cpu/simd/ternary.h"
#include "kernels/cpu/split.h"

namespace ternd::cpu {
namespace {

// A task's sums and one chunk of its weights fit an L2 cache of 1 MiB.
constexpr int64_t kBandWidth = 256;
constexpr int64_t kMostTokens = 512;

// With this few tokens the weights are the traffic. Bands of one strip read them in order, keep
// their expansion in the L1 cache, and share them out evenly.
constexpr int64_t kFewTokens = 32;

// A band of heads may start and end inside a strip.
constexpr int64_t kMostStrips = kBandWidth / kStripWidth + 1;
constexpr int64_t kSumsStride = kMostStrips * kStripWidth + kLineWords;
constexpr int64_t kStripWords = kChunkWords * kStripWidth;

// Rewrites `words` of each column of a strip, which has a step for each column.
void Int16ToBf16(const Word* from, const float* steps, int64_t words, Word* to) {
  float values[2 * kStripWidth];
  for (int64_t first = 0; first < words * kStripWidth; first += kStripWidth) {
    const auto* const pairs = reinterpret_cast<const int16_t*>(from + first);
    for (int64_t column = 0; column < kStripWidth; ++column) {
      values[2 * column] = static_cast<float>(pairs[2 * column]) * steps[column];
      values[2 * column + 1] = static_cast<float>(pairs[2 * column + 1]) * steps[column];
    }
    Narrow(values, std::ssize(values), DType::kBF16, reinterpret_cast<std::byte*>(to + first));
  }
}

// Some tokens of one band of x W^T, in one thread's scratch memory.
class Tile {
 public:
  Tile(const ChunkedOperand& x, const CpuWeight& weight, const Band& band, int64_t first_token,
       int64_t tokens, float* sums, Word* expanded)
      : x_(x),
        weight_(weight),
        first_token_(first_token),
        tokens_(tokens),
        offset_(band.first % kStripWidth),
        sums_(sums),
        expanded_(expanded) {
    AddStrips(band.first, band.count);
    if (band.second != 0) AddStrips(band.second, band.count);
  }

  void Compute() {
    if (x_.encoding() == Encoding::kInt8) {
      ComputeFast();
    } else if (weight_.is_dense()) {
      ComputeDense();
    } else {
      ComputeAccurate();
    }
  }

  // The band's columns of x W^T for one of the tile's tokens. Call once for each.
  float* Row(int64_t token) {
    float* const row = sums_ + (token - first_token_) * kSumsStride;
    if (x_.encoding() == Encoding::kInt8) {
      DequantizeSums(row, std::ssize(strips_) * kStripWidth, excess_.data(), steps_.data(),
                     x_.steps(0)[token]);
    }
    return row + offset_;
  }

 private:
  using Pointers = absl::InlinedVector<const Word*, kMostStrips>;

  void AddStrips(int64_t first, int64_t count) {
    for (int64_t strip = first / kStripWidth; strip * kStripWidth < first + count; ++strip) {
      strips_.push_back(strip);
    }
  }

  // All but B, for the tokens after the first `skip`.
  Product ProductOf(int64_t chunk, int64_t skip = 0) const {
    return {.encoding = x_.encoding(),
            .rows = tokens_ - skip,
            .words = x_.chunk_words(chunk),
            .a = x_.words(chunk, first_token_ + skip),
            .a_stride = x_.stride(),
            .c = sums_ + skip * kSumsStride,
            .c_stride = kSumsStride,
            .accumulate = chunk > 0,
            .row_steps = x_.steps(chunk) + first_token_ + skip,
            .column_steps = steps_.data(),
            .a_is_cold = tokens_ > kFewTokens};
  }

  absl::Span<const TernaryTile> Codes(int64_t strip, int64_t chunk) const {
    return {weight_.tiles(strip) + chunk * kChunkWords / TernaryTile::kWords,
            static_cast<size_t>(x_.chunk_words(chunk) / TernaryTile::kWords)};
  }

  void ComputeAccurate() {
    for (int64_t chunk = 0; chunk < x_.chunks(); ++chunk) {
      Pointers b;
      int64_t done = 0;
      for (int64_t i = 0; i < std::ssize(strips_); ++i) {
        Word* const strip = expanded_ + i * kStripWords;
        b.push_back(strip);
        if (x_.encoding() == Encoding::kBf16) {
          ExpandToBf16(Codes(strips_[i], chunk), strip);
        } else {
          Product first_tokens = ProductOf(chunk);
          first_tokens.c += i * kStripWidth;
          done = ExpandToInt16AndMultiply(Codes(strips_[i], chunk), strip, &steps_[i * kStripWidth],
                                          first_tokens);
        }
      }
      Product product = ProductOf(chunk, done);
      product.strips = b;
      Multiply(product);
    }
  }

  void ComputeDense() {
    for (int64_t chunk = 0; chunk < x_.chunks(); ++chunk) {
      Pointers b;
      for (int64_t i = 0; i < std::ssize(strips_); ++i) {
        float* const steps = &steps_[i * kStripWidth];
        std::copy_n(weight_.steps(chunk) + strips_[i] * kStripWidth, kStripWidth, steps);
        b.push_back(weight_.words(strips_[i]) + chunk * kStripWords);
        if (x_.encoding() == Encoding::kBf16) {
          Word* const strip = expanded_ + i * kStripWords;
          Int16ToBf16(std::exchange(b.back(), strip), steps, x_.chunk_words(chunk), strip);
        }
      }
      Product product = ProductOf(chunk);
      product.strips = b;
      Multiply(product);
    }
  }

  void ComputeFast() {
    for (int64_t i = 0; i < std::ssize(strips_); ++i) {
      const int64_t row = strips_[i] * kStripWidth;
      std::copy_n(weight_.steps() + row, kStripWidth, &steps_[i * kStripWidth]);
      std::copy_n(weight_.excess() + row, kStripWidth, &excess_[i * kStripWidth]);
    }
    auto strips_of = [&](int64_t chunk) {
      Pointers b;
      if (chunk == x_.chunks()) return b;
      for (const int64_t strip : strips_) b.push_back(weight_.words(strip) + chunk * kStripWords);
      return b;
    };
    for (int64_t chunk = 0; chunk < x_.chunks(); ++chunk) {
      const Pointers b = strips_of(chunk);
      const Pointers next = strips_of(chunk + 1);
      Product product = ProductOf(chunk);
      product.strips = b;
      if (tokens_ > kFewTokens) product.next_strips = next;
      Multiply(product);
    }
  }

  const ChunkedOperand& x_;
  const CpuWeight& weight_;
  int64_t first_token_, tokens_;
  int64_t offset_;  // Of the band in its first strip.
  float* sums_;
  Word* expanded_;
  absl::InlinedVector<int64_t, kMostStrips> strips_;
  std::array<float, kMostStrips * kStripWidth> steps_;
  std::array<int32_t, kMostStrips * kStripWidth> excess_;
};

template <class Epilogue>
absl::Status ProjectWith(Context& context, const Operand& operand, const CpuWeight& weight,
                         const Epilogue& epilogue) {
  const ChunkedOperand x(operand);
  const Finisher<Epilogue> finisher(epilogue,
                                    operand.tokens <= kFewTokens ? kStripWidth : kBandWidth);
  const int64_t bands = finisher.bands();
  const Split tokens = SplitRows(operand.tokens, kMostTokens, bands, context.pool.threads());

  const Workspace::Scope scope(context.workspace);
  ABSL_ASSIGN_OR_RETURN(const auto sums, context.NewScratch<float>(tokens.part * kSumsStride));
  ABSL_ASSIGN_OR_RETURN(const auto expanded, context.NewScratch<Word>(kMostStrips * kStripWords));
  context.pool.ForEach(tokens.parts() * bands, [&](int64_t task, int thread) {
    const Band band = finisher.BandAt(task % bands);
    const int64_t first = tokens.First(task / bands);
    const int64_t end = first + tokens.Count(task / bands);
    Tile tile(x, weight, band, first, end - first, sums[thread], expanded[thread]);
    tile.Compute();
    for (int64_t token = first; token < end; ++token) {
      PrefetchRow(band.out.At(std::min(token + kRowsAhead, end - 1)),
                  band.count * SizeOf(band.out.dtype));
      finisher.Finish(context, band, token, tile.Row(token));
    }
  });
  return absl::OkStatus();
}

}  // namespace

absl::Status Project(Context& context, const Operand& x, const CpuWeight& weight,
                     const Epilogue& epilogue) {
  return std::visit([&](const auto& kind) { return ProjectWith(context, x, weight, kind); },
                    epilogue);
}

}  // namespace ternd::cpu
