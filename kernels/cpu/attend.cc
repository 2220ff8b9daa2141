#include "kernels/cpu/attend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "absl/container/inlined_vector.h"
#include "absl/status/status_macros.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/prefetcher.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/softmax.h"
#include "kernels/cpu/simd/strips.h"
#include "kernels/cpu/split.h"
#include "kernels/ops/attention.h"

namespace ternd::cpu {
namespace {

// A block of keys and values stays in the L2 cache while a task's queries pass by, a few at a time.
constexpr int64_t kKeyBlock = 512;
constexpr int64_t kMostQueries = 384;
constexpr int64_t kQueriesAtOnce = kRowMultiple;

// The extra cache line spreads neighbouring queries over the sets of the cache.
constexpr int64_t kScoresStride = kKeyBlock + kLineWords;

using Strips = absl::InlinedVector<const Word*, kKeyBlock / kStripWidth>;

Strips EvenlySpaced(const Word* first, int64_t count, int64_t stride) {
  Strips strips;
  for (int64_t i = 0; i < count; ++i) strips.push_back(first + i * stride);
  return strips;
}

// BF16 is too coarse for accurate results from inputs that came with more bits.
Encoding ChooseEncoding(const AttendStep& step) {
  const bool enough = step.q.dtype == DType::kBF16 || step.precision == Precision::kFast;
  return enough && NativeDotProducts().bf16 ? Encoding::kBf16 : Encoding::kF32;
}

// Flash attention. A "head" here is one head of one batch entry.
class Attention {
 public:
  Attention(Context& context, const AttendStep& step)
      : context_(context),
        step_(step),
        encoding_(ChooseEncoding(step)),
        heads_(step.q.batch * step.q.heads),
        width_(RoundUp(step.q.dim, kStripWidth)),
        row_words_(width_ / ValuesPerWord(encoding_)),
        head_words_(RoundUp(step.k.tokens, kStripWidth) * row_words_),
        keys_{step.k.tokens, kKeyBlock},
        queries_(SplitRows(step.q.tokens, kMostQueries, heads_, context.pool.threads())) {}

  absl::Status Run() {
    // Where a task has a head to itself, it packs the head too, into memory that stays in cache.
    const bool shared = queries_.parts() > 1;
    ThreadPool& pool = context_.pool;
    const int64_t slots = shared || heads_ <= pool.threads() ? heads_ : pool.threads();
    const Workspace::Scope scope(context_.workspace);
    ABSL_ASSIGN_OR_RETURN(Word* const packed,
                          context_.workspace.NewArray<Word>(2 * slots * head_words_));
    ABSL_ASSIGN_OR_RETURN(rows_, context_.NewScratch<Word>(queries_.part * row_words_));
    ABSL_ASSIGN_OR_RETURN(totals_, context_.NewScratch<float>(queries_.part * width_));
    ABSL_ASSIGN_OR_RETURN(scores_, context_.NewScratch<float>(kQueriesAtOnce * kScoresStride));
    ABSL_ASSIGN_OR_RETURN(weights_, context_.NewScratch<Word>(kQueriesAtOnce * kScoresStride));
    auto slot = [&](int64_t head, int thread) {
      return packed + 2 * head_words_ * (slots == heads_ ? head : thread);
    };
    if (shared) {
      pool.ForEach(heads_ * keys_.parts(), [&](int64_t task, int thread) {
        const int64_t head = task / keys_.parts();
        Pack(head, task % keys_.parts(), slot(head, thread), thread);
      });
    }
    pool.ForEach(heads_ * queries_.parts(), [&](int64_t task, int thread) {
      const int64_t head = task / queries_.parts();
      for (int64_t block = 0; !shared && block < keys_.parts(); ++block) {
        Pack(head, block, slot(head, thread), thread);
      }
      AttendQueries(head, task % queries_.parts(), slot(head, thread), thread);
    });
    return absl::OkStatus();
  }

 private:
  // Where a block of keys lies in its head's memory: the strips of k^T, then those of v.
  struct BlockLayout {
    int64_t padded_keys, key_words;
    int64_t k, k_stride;
    int64_t v, v_stride;
  };

  BlockLayout LayoutOf(int64_t block) const {
    const int64_t padded_keys = RoundUp(keys_.Count(block), kStripWidth);
    const int64_t key_words = padded_keys / ValuesPerWord(encoding_);
    const int64_t k = 2 * keys_.First(block) * row_words_;
    return {padded_keys,
            key_words,
            k,
            row_words_ * kStripWidth,
            k + padded_keys * row_words_,
            key_words * kStripWidth};
  }

  static std::byte* At(const Heads& x, int64_t head, int64_t token) {
    return x.At(head / x.heads, head % x.heads, token);
  }

  // Writes `count` tokens as rows of words, negated if asked. Zeros pad the rows, and stand for
  // tokens past the end.
  void Gather(const Heads& x, int64_t head, int64_t first, int64_t count, Word* rows,
              bool negate = false) const {
    const DType dtype = encoding_ == Encoding::kBf16 ? DType::kBF16 : DType::kF32;
    const int64_t present = std::min(count, x.tokens - first);
    const int64_t unwritten = x.dim < width_ ? 0 : present;
    std::fill(rows + unwritten * row_words_, rows + count * row_words_, 0);
    const std::byte* from = At(x, head, first);
    const int64_t pitch = x.token_stride * SizeOf(x.dtype);
    for (int64_t i = 0; i < present; ++i, from += pitch) {
      if (first + i + kRowsAhead < x.tokens) {
        PrefetchRow(from + kRowsAhead * pitch, x.dim * SizeOf(x.dtype));
      }
      auto* const to = reinterpret_cast<std::byte*>(rows + i * row_words_);
      if (x.dtype == dtype && !negate) {
        std::memcpy(to, from, x.dim * SizeOf(dtype));
      } else {
        alignas(kLineBytes) float values[AttentionOp::kMaxHeadDim];
        Widen(from, x.dtype, x.dim, values);
        if (negate) Scale(values, x.dim, -1);
        Narrow(values, x.dim, dtype, to);
      }
    }
  }

  void Pack(int64_t head, int64_t block, Word* packed, int thread) const {
    const BlockLayout layout = LayoutOf(block);
    const int per_word = ValuesPerWord(encoding_);
    Word* const rows = rows_[thread];
    for (int64_t key = 0; key < layout.padded_keys; key += kStripWidth) {
      Gather(step_.k, head, keys_.First(block) + key, kStripWidth, rows);
      TransposeToStrip(rows, row_words_, packed + layout.k + key * row_words_);
      Gather(step_.v, head, keys_.First(block) + key, kStripWidth, rows);
      for (int64_t i = 0; i < kStripWidth; i += per_word) {
        InterleaveToStrips(encoding_, rows + i * row_words_, width_,
                           packed + layout.v + (key + i) / per_word * kStripWidth, layout.v_stride);
      }
    }
  }

  void AttendQueries(int64_t head, int64_t part, const Word* packed, int thread) const {
    const int64_t first = queries_.First(part);
    const Split queries{queries_.Count(part), kQueriesAtOnce};
    // The queries take the scale's sign, so that the largest score has the largest weight.
    Gather(step_.q, head, first, RoundUp(queries.size, kRowMultiple), rows_[thread],
           step_.scale < 0);
    const float factor = std::min(std::abs(step_.scale) * std::numbers::log2e_v<float>,
                                  std::numeric_limits<float>::max());
    std::array<RunningSoftmax, kMostQueries> running{};

    for (int64_t block = 0; block < keys_.parts(); ++block) {
      const BlockLayout layout = LayoutOf(block);
      const Strips k =
          EvenlySpaced(packed + layout.k, layout.padded_keys / kStripWidth, layout.k_stride);
      const Strips v = EvenlySpaced(packed + layout.v, width_ / kStripWidth, layout.v_stride);
      for (int64_t i = 0; i < queries.parts(); ++i) {
        const int64_t row = queries.First(i);
        const int64_t rows = queries.Count(i);
        float* const totals = totals_[thread] + row * width_;
        Multiply({encoding_, rows, row_words_, rows_[thread] + row * row_words_, row_words_, k,
                  scores_[thread], kScoresStride});
        WeighScores({rows, keys_.Count(block), scores_[thread], kScoresStride, factor, encoding_,
                     weights_[thread], kScoresStride, &running[row], totals, width_});
        Multiply({encoding_, rows, layout.key_words, weights_[thread], kScoresStride, v, totals,
                  width_, block > 0});
      }
    }

    const Heads& out = step_.out;
    const int64_t pitch = out.token_stride * SizeOf(out.dtype);
    std::byte* to = At(out, head, first);
    for (int64_t row = 0; row < queries.size; ++row, to += pitch) {
      if (row + kRowsAhead < queries.size) {
        PrefetchRow(to + kRowsAhead * pitch, out.dim * SizeOf(out.dtype));
      }
      float* const totals = totals_[thread] + row * width_;
      Scale(totals, width_, 1 / running[row].sum);
      context_.Store(totals, out.dim, out.dtype, to);
    }
  }

  Context& context_;
  const AttendStep& step_;
  Encoding encoding_;
  int64_t heads_;
  int64_t width_;       // The head size, padded to whole strips.
  int64_t row_words_;   // Of one token.
  int64_t head_words_;  // Of one head's k, or its v.
  Split keys_, queries_;
  PerThread<Word> rows_{}, weights_{};
  PerThread<float> scores_{}, totals_{};
};

}  // namespace

absl::Status Attend(Context& context, const AttendStep& step) {
  return Attention(context, step).Run();
}

}  // namespace ternd::cpu
