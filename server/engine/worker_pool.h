#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "kernels/core/backend.h"

namespace ternd {

// A bounded first-in, first-out queue, served by threads that each own a backend. Thread-safe.
class WorkerPool {
 public:
  // A task's reply runs once its place is free, so the caller's next task is never refused for it.
  using Reply = absl::AnyInvocable<void() &&>;
  using Task = absl::AnyInvocable<Reply(Backend&) &&>;

  struct Stats {
    int64_t queued = 0, running = 0;
  };

  WorkerPool(std::vector<std::unique_ptr<Backend>> backends, int64_t max_queued);

  // Runs what is queued first.
  ~WorkerPool();

  // Drops the task, and returns false, if `max_queued` are already waiting for a worker.
  [[nodiscard]] bool TrySubmit(Task task);

  Stats stats() const;

 private:
  void Work(Backend& backend);

  const int64_t capacity_;  // Of tasks that are queued or running.

  mutable std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::deque<Task> queue_;  // Guarded by `mutex_`, like the next two.
  int64_t running_ = 0;
  bool stopping_ = false;

  std::vector<std::jthread> workers_;  // Last, so that they end before the rest does.
};

}  // namespace ternd
