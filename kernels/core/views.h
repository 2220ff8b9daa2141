#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/portable.h"
#include "kernels/core/types.h"

// Strided windows on a backend's memory. They own nothing, and strides count elements.
namespace ternd {

// [batch, heads, tokens, dim] in any order of the first three; `dim` is contiguous.
struct Heads {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t batch = 0, heads = 0, tokens = 0, dim = 0;
  int64_t batch_stride = 0, head_stride = 0, token_stride = 0;

  TERND_HOST_DEVICE std::byte* At(int64_t b, int64_t head, int64_t token) const {
    return data + (b * batch_stride + head * head_stride + token * token_stride) * SizeOf(dtype);
  }
};

// An element for each score of attention: [sequences, heads, queries, keys]. An axis that
// broadcasts has stride 0, and the keys otherwise have stride 1.
template <class T>
struct ScoresView {
  const T* data = nullptr;
  int64_t sequence_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  TERND_HOST_DEVICE const T* At(int64_t sequence, int64_t head, int64_t query, int64_t key) const {
    return data + sequence * sequence_stride + head * head_stride + query * query_stride +
           key * key_stride;
  }
};

// [rows, columns], with contiguous rows.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0, columns = 0;
  int64_t row_stride = 0;

  TERND_HOST_DEVICE std::byte* At(int64_t row, int64_t column = 0) const {
    return data + (row * row_stride + column) * SizeOf(dtype);
  }

  Matrix Rows(int64_t first, int64_t count) const {
    return {At(first), dtype, count, columns, row_stride};
  }

  Matrix Columns(int64_t first, int64_t count) const {
    return {At(0, first), dtype, rows, count, row_stride};
  }

  // Reads each row as one token's heads, side by side.
  Heads SplitHeads(int64_t heads) const {
    const int64_t dim = columns / heads;
    return {data, dtype, 1, heads, rows, dim, rows * row_stride, dim, row_stride};
  }
};

}  // namespace ternd
