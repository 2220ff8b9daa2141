#include "kernels/cpu/operand.h"

#include "absl/status/status_macros.h"
#include "kernels/cpu/simd/quantize.h"
#include "kernels/cpu/simd/rows.h"

namespace ternd::cpu {
namespace {

// With fewer tokens, expanding weights in registers beats expanding them for AMX.
constexpr int64_t kFewestTokensForAmx = 13;

// Vector units multiply 16-bit integers as fast as BF16, with a tenth of the error. AMX has only
// BF16, which is too coarse for an input that came with more bits.
Encoding ChooseEncoding(Precision precision, const Matrix& source) {
  if (precision == Precision::kFast) return Encoding::kInt8;
  const bool amx = NativeDotProducts().amx && source.rows >= kFewestTokensForAmx;
  return amx && source.dtype == DType::kBF16 ? Encoding::kBf16 : Encoding::kInt16;
}

}  // namespace

absl::StatusOr<Operand> ChunkedOperand::Make(Context& context, const Matrix& source,
                                             Precision precision, TokenReader read) {
  ChunkedOperand x(ChooseEncoding(precision, source), source.rows, source.columns);
  Workspace& workspace = context.workspace;
  const int64_t rows = x.chunks() * x.padded_tokens_;
  ABSL_ASSIGN_OR_RETURN(x.words_, workspace.NewArray<Word>(rows * x.stride()));
  ABSL_ASSIGN_OR_RETURN(float* const steps, workspace.NewArray<float>(rows));
  // Kernels compute some spare tokens, which stale subnormal steps would slow down.
  std::fill_n(steps, rows, 0.0F);

  const Workspace::Scope scope(workspace);
  ABSL_ASSIGN_OR_RETURN(const auto values, context.NewScratch<float>(source.columns));
  context.pool.ForEachRow(source.rows, source.columns, [&](int64_t token, int thread) {
    read(token, values[thread]);
    x.Encode(token, values[thread], steps + token);
  });
  return Operand{source.rows,
                 source.columns,
                 precision,
                 {reinterpret_cast<std::byte*>(x.words_), source.dtype, source.rows},
                 steps};
}

ChunkedOperand::ChunkedOperand(Encoding encoding, int64_t tokens, int64_t columns)
    : encoding_(encoding),
      padded_tokens_(RoundUp(tokens, kRowMultiple)),
      row_words_(columns / ValuesPerWord(encoding)) {}

ChunkedOperand::ChunkedOperand(const Operand& operand)
    : ChunkedOperand(ChooseEncoding(operand.precision, operand.values), operand.tokens,
                     operand.columns) {
  words_ = reinterpret_cast<Word*>(operand.values.data);
  steps_ = operand.scales;
}

void ChunkedOperand::Encode(int64_t token, float* values, float* steps) const {
  const int per_word = ValuesPerWord(encoding_);
  if (encoding_ == Encoding::kInt8) *steps = Rotate(values, row_words_ * per_word);
  for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
    const float* const from = values + chunk * kChunkWords * per_word;
    const int64_t size = chunk_words(chunk) * per_word;
    Word* const to = words(chunk, token);
    if (encoding_ == Encoding::kInt8) {
      QuantizeToInt8(from, size, *steps, kInt8Offset, to);
    } else if (encoding_ == Encoding::kInt16) {
      steps[chunk * padded_tokens_] = QuantizeToInt16(from, size, to);
    } else {
      Narrow(from, size, DType::kBF16, reinterpret_cast<std::byte*>(to));
    }
  }
}

}  // namespace ternd::cpu
