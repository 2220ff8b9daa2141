#pragma once

#include <cstdint>

#include "kernels/core/views.h"

// Attention's two products for a few queries, in F32, on keys or values as they lie in memory.
namespace ternd::cpu {

struct UnpackedProduct {
  int64_t rows;
  const float* a;
  int64_t a_stride;
  Matrix b;  // A row for each key, in any type.
  float* c;
  int64_t c_stride;
};

// C = A B^T. The rows of C need room for a multiple of kStripWidth keys.
void ScoreKeys(const UnpackedProduct& product);

// C += A B, where a weight of zero also hides infinity and NaN.
void AddValues(const UnpackedProduct& product);

}  // namespace ternd::cpu
