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

// out = softmax(scale * q k^T) v, per batch entry and head. q, k and v share a type and a `dim`.
struct AttendStep {
  Heads q, k, v;
  Heads out;  // Any type.
  float scale;
  Precision precision;
};

}  // namespace ternd
