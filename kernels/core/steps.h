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
// `mlp` gets silu(gate) * value. Each of the five is a multiple of 128 wide.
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
  int64_t batch_entry;
  int64_t first_query, queries;
  int64_t first_key, keys;
};

// Hides the keys that come after a query's own.
enum class Causal : uint8_t {
  kNone,
  kTopLeft,      // A sequence's first query goes with its first key.
  kBottomRight,  // Its last query goes with its last key.
};

// [batch, heads, queries, keys] bytes, of which a zero hides that key from that query. An axis
// that broadcasts has stride 0, and the keys otherwise have stride 1.
struct MaskView {
  const uint8_t* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
};

// out = softmax(scale * q k^T) v, per sequence and head. q, k and v share a type, and q and k a
// `dim`. A query that sees no key gets zeros; ops/visibility.h says which keys it sees.
//
// Without DeviceInfo::attention_options, q, k and v also share `heads` and `dim`, and the fields
// after `precision` keep their defaults.
struct AttendStep {
  Heads q, k, v;
  Heads out;  // Any type.
  float scale;
  Precision precision;
  Causal causal = Causal::kNone;
  MaskView mask = {};
  // Between them they have each query once. If there are none, each batch entry is a sequence.
  const Sequence* sequences = nullptr;
  int64_t sequence_count = 0;
};

}  // namespace ternd
