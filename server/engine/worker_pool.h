#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "kernels/core/backend.h"
#include "server/engine/watched_backend.h"

namespace ternd {

// A bounded first-in, first-out queue, served by threads that each own a backend. Thread-safe.
class WorkerPool {
 public:
  // A task's reply runs once its place is free, so the caller's next task is never refused for it.
  using Reply = absl::AnyInvocable<void() &&>;
  using Task = absl::AnyInvocable<Reply(WatchedBackend&) &&>;

  struct Limits {
    int64_t queued = 0;  // Tasks that wait for a worker.
    int64_t bytes = 0;   // Of all that are queued or running.
  };

  struct Stats {
    int64_t queued = 0, running = 0, bytes = 0;
    std::chrono::nanoseconds longest_step{};  // Of those that are running now.
  };

  // Refusals call the pool by `name`.
  WorkerPool(std::string name, std::vector<std::unique_ptr<Backend>> backends, Limits limits);

  // Runs what is queued first.
  ~WorkerPool();

  // Drops a task that would exceed a limit and returns ResourceExhausted: a BusyError(), unless
  // not even an empty pool would take it.
  absl::Status Submit(Task task, int64_t bytes);

  Stats stats() const;

 private:
  struct Entry {
    Task task;
    int64_t bytes;
  };

  absl::Status CheckRoom(int64_t bytes) const;  // Needs `mutex_`.
  void Work(WatchedBackend& backend);

  const std::string name_;
  const Limits limits_;
  std::deque<WatchedBackend> backends_;

  mutable std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::deque<Entry> queue_;  // Guarded by `mutex_`, like the next three.
  int64_t running_ = 0;
  int64_t bytes_ = 0;
  bool stopping_ = false;

  std::vector<std::jthread> workers_;  // Last, so that they end before the rest does.
};

}  // namespace ternd
