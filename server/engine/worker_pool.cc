#include "server/engine/worker_pool.h"

#include <utility>

namespace ternd {

WorkerPool::WorkerPool(std::vector<std::unique_ptr<Backend>> backends, int64_t max_queued)
    : capacity_(std::ssize(backends) + max_queued) {
  for (std::unique_ptr<Backend>& backend : backends) {
    workers_.emplace_back([this, backend = std::move(backend)] { Work(*backend); });
  }
}

WorkerPool::~WorkerPool() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  work_arrived_.notify_all();
}

bool WorkerPool::TrySubmit(Task task) {
  {
    const std::scoped_lock lock(mutex_);
    if (std::ssize(queue_) + running_ >= capacity_) return false;
    queue_.push_back(std::move(task));
  }
  work_arrived_.notify_one();
  return true;
}

void WorkerPool::Work(Backend& backend) {
  std::unique_lock lock(mutex_);
  while (true) {
    work_arrived_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Task task = std::move(queue_.front());
    queue_.pop_front();
    ++running_;
    lock.unlock();
    Reply reply = std::exchange(task, nullptr)(backend);
    lock.lock();
    --running_;
    lock.unlock();
    std::exchange(reply, nullptr)();
    lock.lock();
  }
}

WorkerPool::Stats WorkerPool::stats() const {
  const std::scoped_lock lock(mutex_);
  return {std::ssize(queue_), running_};
}

}  // namespace ternd
