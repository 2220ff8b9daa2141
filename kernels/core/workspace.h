#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/core/allocator.h"
#include "kernels/core/tensor.h"
#include "kernels/core/views.h"

namespace ternd {

// One backend's scratch memory, handed out like a stack. It keeps what its largest call needed, so
// in steady state a call allocates nothing. Not thread-safe.
class Workspace {
 public:
  // Takes back, when it ends, all that was handed out while it lived. Steps that are still queued
  // on that memory are safe, because a backend runs its steps in order.
  class Scope {
   public:
    explicit Scope(Workspace& workspace)
        : workspace_(workspace), top_(workspace.top_), used_(workspace.used_) {}
    ~Scope() {
      workspace_.top_ = top_;
      workspace_.used_ = used_;
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Workspace& workspace_;
    int64_t top_, used_;
  };

  explicit Workspace(Allocator allocator) : allocator_(allocator) {}

  // Each returns uninitialised memory, aligned to kBufferAlignment, or ResourceExhausted.
  absl::StatusOr<std::byte*> Allocate(int64_t bytes);
  absl::StatusOr<Tensor> NewTensor(DType dtype, const Shape& shape);
  absl::StatusOr<Matrix> NewMatrix(DType dtype, int64_t rows, int64_t columns);
  template <class T>
  absl::StatusOr<T*> NewArray(int64_t count) {
    absl::StatusOr<std::byte*> data = Allocate(count * static_cast<int64_t>(sizeof(T)));
    if (!data.ok()) return data.status();
    return reinterpret_cast<T*>(*data);
  }

  // Takes everything back. No queued step may still use it.
  void Reset();

  // Resets, and returns the memory to the system.
  void Release();

  int64_t capacity() const { return chunks_.empty() ? 0 : chunks_.back().end; }

 private:
  // Chunks lie end to end on the axis that `top_` moves along.
  struct Chunk {
    Buffer memory;
    int64_t begin, end;
  };

  Allocator allocator_;
  std::vector<Chunk> chunks_;
  int64_t top_ = 0;
  int64_t used_ = 0;  // `top_` less the gaps at the ends of chunks.
  int64_t most_used_ = 0;
};

}  // namespace ternd
