#include "kernels/cpu/packed_head.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/simd/prefetcher.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/strips.h"
#include "kernels/ops/qkv.h"

namespace ternd::cpu {
namespace {

static_assert(kBlockStrips <= kLineWords, "a block has one line for its withheld keys");

PackedHead::Strips EvenlySpaced(const Word* first, int64_t count, int64_t stride) {
  PackedHead::Strips strips;
  for (int64_t i = 0; i < count; ++i) strips.push_back(first + i * stride);
  return strips;
}

bool AllFinite(Encoding encoding, const Word* words, int64_t count) {
  // Adding one to an exponent carries into the sign's place only if the exponent is all ones.
  const Word ones = encoding == Encoding::kBf16 ? 0x00800080 : 0x00800000;
  Word carries = 0;
  for (int64_t i = 0; i < count; ++i) carries |= (words[i] & ones * 0xff) + ones;
  return (carries & ones << 8) == 0;
}

// Zeroes those of kStripWidth rows that are not finite, and returns the set of them.
Word WithholdNonFinite(const RowFormat& format, Word* rows) {
  if (AllFinite(format.encoding, rows, kStripWidth * format.words)) return 0;
  Word withheld = 0;
  for (int64_t i = 0; i < kStripWidth; ++i, rows += format.words) {
    if (AllFinite(format.encoding, rows, format.words)) continue;
    std::fill_n(rows, format.words, 0);
    withheld |= Word{1} << i;
  }
  return withheld;
}

}  // namespace

void RowFormat::Gather(const Matrix& x, int64_t first, int64_t count, Word* rows,
                       bool negate) const {
  const DType dtype = TypeOf(encoding);
  const int64_t present = std::min(count, x.rows - first);
  const int64_t unwritten = x.columns < width ? 0 : present;
  std::fill(rows + unwritten * words, rows + count * words, 0);
  const std::byte* from = x.At(first);
  const int64_t pitch = x.row_stride * SizeOf(x.dtype);
  for (int64_t i = 0; i < present; ++i, from += pitch) {
    if (first + i + kRowsAhead < x.rows) {
      PrefetchRow(from + kRowsAhead * pitch, x.columns * SizeOf(x.dtype));
    }
    auto* const to = reinterpret_cast<std::byte*>(rows + i * words);
    if (x.dtype == dtype && !negate) {
      std::memcpy(to, from, x.columns * SizeOf(dtype));
    } else {
      alignas(kLineBytes) float values[Qkv::kMaxHeadDim];
      Widen(from, x.dtype, x.columns, values);
      if (negate) Scale(values, x.columns, -1);
      Narrow(values, x.columns, dtype, to);
    }
  }
}

PackedHead::BlockLayout PackedHead::LayoutOf(int64_t block) const {
  const int64_t padded_keys = RoundUp(blocks().Count(block), kStripWidth);
  Word* const k = memory_ + Words(k_format_, v_format_, blocks().First(block));
  Word* const v = k + padded_keys * k_format_.words;
  return {.padded_keys = padded_keys,
          .k = k,
          .v = v,
          .withheld = v + padded_keys * v_format_.words,
          .v_stride = padded_keys / ValuesPerWord(v_format_.encoding) * kStripWidth};
}

void PackedHead::Pack(int64_t block, bool withhold, Word* rows) const {
  const BlockLayout layout = LayoutOf(block);
  const int per_word = ValuesPerWord(v_format_.encoding);
  for (int64_t key = 0; key < layout.padded_keys; key += kStripWidth) {
    k_format_.Gather(k_, blocks().First(block) + key, kStripWidth, rows);
    TransposeToStrip(rows, k_format_.words, layout.k + key * k_format_.words);
    v_format_.Gather(v_, blocks().First(block) + key, kStripWidth, rows);
    layout.withheld[key / kStripWidth] = withhold ? WithholdNonFinite(v_format_, rows) : 0;
    for (int64_t i = 0; i < kStripWidth; i += per_word) {
      InterleaveToStrips(v_format_.encoding, rows + i * v_format_.words, v_format_.width,
                         layout.v + (key + i) / per_word * kStripWidth, layout.v_stride);
    }
  }
}

PackedHead::Strips PackedHead::Keys(int64_t block, int64_t first, int64_t count) const {
  return EvenlySpaced(LayoutOf(block).k + first * k_format_.words, CeilDiv(count, kStripWidth),
                      k_format_.words * kStripWidth);
}

PackedHead::Strips PackedHead::Values(int64_t block, int64_t first) const {
  const BlockLayout layout = LayoutOf(block);
  return EvenlySpaced(layout.v + first / ValuesPerWord(v_format_.encoding) * kStripWidth,
                      v_format_.width / kStripWidth, layout.v_stride);
}

void PackedHead::AddValue(int64_t key, float weight, float* totals) const {
  Word row[Qkv::kMaxHeadDim];
  float value[Qkv::kMaxHeadDim];
  v_format_.Gather(v_, key, 1, row);
  Widen(reinterpret_cast<const std::byte*>(row), TypeOf(v_format_.encoding), v_.columns, value);
  for (int64_t i = 0; i < v_.columns; ++i) totals[i] += weight * value[i];
}

}  // namespace ternd::cpu
