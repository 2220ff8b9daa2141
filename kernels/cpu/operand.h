#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/core/steps.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/simd/multiply.h"

namespace ternd::cpu {

// A projection sums in chunks of this many words: 32 tokens of one fit the L1 cache.
inline constexpr int64_t kChunkWords = 256;

// The CPU's reading of an Operand: words in the order [chunk][token][word], so that what a product
// takes is contiguous.
class ChunkedOperand {
 public:
  // Writes one token's values.
  using TokenReader = absl::FunctionRef<void(int64_t token, float* values)>;

  // Encodes a matrix of the shape of `source`, as accurately as its type deserves.
  static absl::StatusOr<Operand> Make(Context& context, const Matrix& source, Precision precision,
                                      TokenReader read);

  explicit ChunkedOperand(const Operand& operand);

  Encoding encoding() const { return encoding_; }
  int64_t chunks() const { return CeilDiv(row_words_, kChunkWords); }
  int64_t chunk_words(int64_t chunk) const {
    return std::min(kChunkWords, row_words_ - chunk * kChunkWords);
  }

  // The extra cache line spreads neighbouring tokens over the sets of the cache.
  int64_t stride() const { return chunk_words(0) + kLineWords; }
  Word* words(int64_t chunk, int64_t token) const {
    return words_ + (chunk * padded_tokens_ + token) * stride();
  }

  // By token. kInt16 has steps for each chunk, kInt8 only those of chunk 0, and kBf16 none.
  const float* steps(int64_t chunk) const { return steps_ + chunk * padded_tokens_; }

 private:
  ChunkedOperand(Encoding encoding, int64_t tokens, int64_t columns);

  void Encode(int64_t token, float* values, float* steps) const;

  Encoding encoding_;
  int64_t padded_tokens_, row_words_;
  Word* words_ = nullptr;
  const float* steps_ = nullptr;
};

}  // namespace ternd::cpu
