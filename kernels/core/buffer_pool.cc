#include "kernels/core/buffer_pool.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/core/portable.h"

namespace ternd {
namespace {

// Four sizes to each doubling: nearby requests share a buffer, and at most a quarter is spare.
int64_t SizeClass(int64_t bytes) {
  const auto size = static_cast<uint64_t>(std::max<int64_t>(bytes, 4096));
  return static_cast<int64_t>(RoundUp(size, std::bit_floor(size) / 4));
}

}  // namespace

std::shared_ptr<BufferPool> BufferPool::Create(Allocator allocator, int64_t max_idle_bytes) {
  return std::shared_ptr<BufferPool>(new BufferPool(allocator, max_idle_bytes));
}

absl::StatusOr<BufferPool::Loan> BufferPool::Borrow(int64_t bytes) {
  const int64_t size = SizeClass(bytes);
  Buffer buffer(nullptr, nullptr);
  {
    const std::scoped_lock lock(mutex_);
    if (auto idle = idle_.extract(size)) {
      buffer = std::move(idle.mapped());
      idle_bytes_ -= size;
    }
  }
  if (buffer == nullptr) {
    ABSL_ASSIGN_OR_RETURN(buffer, allocator_(size));
  }
  auto give_back = [pool = shared_from_this(), size, free = buffer.get_deleter()](std::byte* data) {
    pool->GiveBack(size, Buffer(data, free));
  };
  return Loan(buffer.release(), std::move(give_back));
}

void BufferPool::GiveBack(int64_t size, Buffer buffer) {
  if (size > max_idle_bytes_) return;
  // Freed after the lock is dropped: freeing pinned memory waits for the device.
  std::multimap<int64_t, Buffer> stale;
  const std::scoped_lock lock(mutex_);
  if (idle_bytes_ + size > max_idle_bytes_) {
    stale.swap(idle_);
    idle_bytes_ = 0;
  }
  idle_.emplace(size, std::move(buffer));
  idle_bytes_ += size;
}

absl::Cord AsCord(BufferPool::Loan loan, int64_t bytes) {
  const std::string_view view(reinterpret_cast<const char*>(loan.get()), bytes);
  return absl::MakeCordFromExternal(view, [loan = std::move(loan)] {});
}

}  // namespace ternd
