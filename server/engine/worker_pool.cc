#include "server/engine/worker_pool.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "server/engine/busy.h"

namespace ternd {

WorkerPool::WorkerPool(std::string name, std::vector<std::unique_ptr<Backend>> backends,
                       Limits limits)
    : name_(std::move(name)), limits_(limits) {
  for (std::unique_ptr<Backend>& backend : backends) {
    WatchedBackend& watched = backends_.emplace_back(std::move(backend));
    workers_.emplace_back([this, &watched] { Work(watched); });
  }
}

WorkerPool::~WorkerPool() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  work_arrived_.notify_all();
}

absl::Status WorkerPool::CheckRoom(int64_t bytes) const {
  if (bytes > limits_.bytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the request and its result take %d bytes, and %s admits at most %d; split the call", bytes,
        name_, limits_.bytes));
  }
  if (std::ssize(queue_) + running_ >= std::ssize(backends_) + limits_.queued) {
    return BusyError(
        absl::StrFormat("%s already has %d calls waiting; try again later", name_, limits_.queued));
  }
  if (bytes > limits_.bytes - bytes_) {
    return BusyError(absl::StrFormat(
        "the request and its result take %d bytes, and %s has %d left; try again later", bytes,
        name_, limits_.bytes - bytes_));
  }
  return absl::OkStatus();
}

absl::Status WorkerPool::Submit(Task task, int64_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    ABSL_RETURN_IF_ERROR(CheckRoom(bytes));
    queue_.push_back({std::move(task), bytes});
    bytes_ += bytes;
  }
  work_arrived_.notify_one();
  return absl::OkStatus();
}

void WorkerPool::Work(WatchedBackend& backend) {
  std::unique_lock lock(mutex_);
  while (true) {
    work_arrived_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    auto [task, bytes] = std::move(queue_.front());
    queue_.pop_front();
    ++running_;
    lock.unlock();
    Reply reply = std::exchange(task, nullptr)(backend);
    lock.lock();
    --running_;
    bytes_ -= bytes;
    lock.unlock();
    std::exchange(reply, nullptr)();
    lock.lock();
  }
}

WorkerPool::Stats WorkerPool::stats() const {
  const std::scoped_lock lock(mutex_);
  Stats stats{std::ssize(queue_), running_, bytes_};
  for (const WatchedBackend& backend : backends_) {
    stats.longest_step = std::max(stats.longest_step, backend.TimeInStep());
  }
  return stats;
}

}  // namespace ternd
