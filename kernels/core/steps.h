#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "kernels/core/types.h"
#include "kernels/core/views.h"

// The arguments of a backend's steps, each with its formula. Pointers are in the backend's memory.
namespace ternd {

// Activations [tokens, columns] made ready for Project(). Their encoding is private to the
// backend that made them.
struct Operand {
  int64_t tokens = 0, columns = 0;
  Precision precision = Precision::kAccurate;
  Matrix values;
  const float* scales = nullptr;  // One per token, if the encoding has any.
};

// (x - mean) / sqrt(variance + eps) * (1 + scale) + shift, per token.
struct NormModulateStep {
  Matrix stream;       // F32 [tokens, width]
  const float* shift;  // [width]
  const float* scale;  // [width]
  float eps;
};

// Per head: x * weight / sqrt(mean(x^2) + eps). Then channels 2p and 2p + 1 of a token turn by
// the angle whose cosine and sine are at [token, p].
struct QkNormRope {
  int head_dim;
  float eps;
  const float* norm_q;  // [head_dim]
  const float* norm_k;  // [head_dim]
  const float* cos;     // [tokens, head_dim / 2]
  const float* sin;     // [tokens, head_dim / 2]
};

// The epilogues: what Project() does with p = x W^T.

// out = p.
struct StoreEpilogue {
  Matrix out;  // Any type.
};

// The columns of p are q, k, v, gate and value. `qkv` gets q and k after `qk`, and v unchanged;
// `mlp` gets silu(gate) * value. Each of the five is a multiple of 128 wide, and either matrix
// may have no columns.
struct QkvMlpEpilogue {
  QkNormRope qk;
  Matrix qkv;  // Of the backend's activation type, [tokens, 3 * width].
  Matrix mlp;  // Of the same type, [tokens, mlp_width].
};

// stream += gate * p.
struct GatedResidualEpilogue {
  const float* gate;  // [width]
  Matrix stream;      // F32 [tokens, width]
};

using Epilogue = std::variant<StoreEpilogue, QkvMlpEpilogue, GatedResidualEpilogue>;

// A run of one batch entry's queries, and the run of its keys that they attend to.
struct Sequence {
  int64_t index, batch_entry;
  int64_t first_query, queries;
  int64_t first_key, keys;
  int64_t targets = 0;  // HSTU's: how many of the last keys are candidates to rank.
};

// Hides the keys that come after a query's own.
enum class Causal : uint8_t {
  kNone,
  kTopLeft,      // A sequence's first query goes with its first key.
  kBottomRight,  // Its last query goes with its last key.
};

// HSTU's mask, which ops/visibility.h defines. A sequence's queries go with its last keys.
struct HstuMask {
  bool causal = true;
  int64_t contextual_seq_len = 0;     // The first tokens, which see all but the targets.
  int64_t max_attn_len = 0;           // The window, or 0 for none.
  int64_t min_full_attn_seq_len = 0;  // The end of the history, which has no window.
};

// Replaces softmax by weights of silu(scale * q k^T + bias), and scales the result.
struct Hstu {
  bool enabled = false;
  HstuMask mask;
  ScoresView<float> bias;
  float out_scale = 1;
  const float* query_scales = nullptr;  // If set, in place of `out_scale`: [batch, tokens].
  int64_t query_scale_stride = 0;       // 1, or 0 if all queries share one.
};

// out = softmax(scale * q k^T) v, per sequence and head. q, k and v share a type, and q and k a
// `dim`. A query that sees no key gets zeros; ops/visibility.h says which keys it sees.
struct AttendStep {
  Heads q, k, v;
  Heads out;  // Any type.
  float scale;
  Precision precision;
  Causal causal = Causal::kNone;
  ScoresView<uint8_t> mask = {};  // A zero hides that key from that query.
  // Between them they have each query once. If there are none, each batch entry is a sequence.
  // They are in host memory, and need only last for the call.
  const Sequence* sequences = nullptr;
  int64_t sequence_count = 0;
  Hstu hstu = {};  // Takes the place of `causal` and `mask`.
};

}  // namespace ternd
