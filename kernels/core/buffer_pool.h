#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/core/allocator.h"

namespace ternd {

// Host buffers for results, kept for reuse: pinning or faulting in a fresh one costs more than
// filling it. Thread-safe, and kept alive by its loans.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  // A buffer that goes back to the pool when its last owner lets go.
  using Loan = std::shared_ptr<std::byte>;

  // At most `max_idle_bytes` wait for reuse.
  static std::shared_ptr<BufferPool> Create(Allocator allocator, int64_t max_idle_bytes);

  absl::StatusOr<Loan> Borrow(int64_t bytes);

 private:
  BufferPool(Allocator allocator, int64_t max_idle_bytes)
      : allocator_(allocator), max_idle_bytes_(max_idle_bytes) {}

  void GiveBack(int64_t size, Buffer buffer);

  const Allocator allocator_;
  const int64_t max_idle_bytes_;
  std::mutex mutex_;
  std::multimap<int64_t, Buffer> idle_;  // By size. Guarded by `mutex_`.
  int64_t idle_bytes_ = 0;               // Guarded by `mutex_`.
};

// The first `bytes` of `loan`, without a copy. The cord keeps the loan.
absl::Cord AsCord(BufferPool::Loan loan, int64_t bytes);

}  // namespace ternd
