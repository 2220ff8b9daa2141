#include "kernels/core/workspace.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"

namespace ternd {
namespace {

constexpr int64_t kSmallestChunk = int64_t{1} << 20;

}  // namespace

absl::StatusOr<std::byte*> Workspace::Allocate(int64_t bytes) {
  bytes = RoundUp(bytes, kBufferAlignment);
  auto fits = [&](const Chunk& chunk) { return std::max(top_, chunk.begin) + bytes <= chunk.end; };
  auto chunk = std::ranges::find_if(chunks_, fits);
  if (chunk == chunks_.end()) {
    const int64_t size = std::max({bytes, kSmallestChunk, chunks_.empty() ? most_used_ : 0});
    ABSL_ASSIGN_OR_RETURN(Buffer memory, allocator_(size));
    chunk = chunks_.insert(chunk, {std::move(memory), capacity(), capacity() + size});
  }
  const int64_t start = std::max(top_, chunk->begin);
  top_ = start + bytes;
  used_ += bytes;
  most_used_ = std::max(most_used_, used_);
  return chunk->memory.get() + (start - chunk->begin);
}

absl::StatusOr<Tensor> Workspace::NewTensor(DType dtype, const Shape& shape) {
  Tensor tensor{dtype, shape};
  ABSL_ASSIGN_OR_RETURN(tensor.data, Allocate(tensor.bytes()));
  return tensor;
}

absl::StatusOr<Matrix> Workspace::NewMatrix(DType dtype, int64_t rows, int64_t columns) {
  ABSL_ASSIGN_OR_RETURN(std::byte* const data, Allocate(rows * columns * SizeOf(dtype)));
  return Matrix{data, dtype, rows, columns, columns};
}

void Workspace::Reset() {
  // The next call gets one chunk as large as all of these, so that no gaps pile up between them.
  if (chunks_.size() > 1) chunks_.clear();
  top_ = used_ = 0;
}

void Workspace::Release() {
  chunks_.clear();
  top_ = used_ = most_used_ = 0;
}

}  // namespace ternd
