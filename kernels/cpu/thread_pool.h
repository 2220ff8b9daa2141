#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace ternd::cpu {

// Runs loops on the calling thread and `threads - 1` workers. Thread-safe: loops take turns.
class ThreadPool {
 public:
  // No two tasks of a loop run at once with the same `thread`, which is below threads().
  using Task = absl::FunctionRef<void(int64_t index, int thread)>;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Runs `task` for each index below `count`, and waits for all. A task must not start a loop.
  void ForEach(int64_t count, Task task);

  // The same for rows of `columns` values, handed out in runs that are worth a thread's while.
  void ForEachRow(int64_t rows, int64_t columns, Task task);

 private:
  struct Loop;

  void Work(int thread);

  std::mutex turn_;                     // Held by the caller whose loop is running.
  std::atomic<Loop*> loop_ = nullptr;   // Null once there is nothing left to claim.
  std::atomic<uint32_t> signals_ = 0;   // Counts the reasons for workers to look at `loop_`.
  std::atomic<uint32_t> visitors_ = 0;  // Workers that may be using what they saw there.
  std::atomic<bool> stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace ternd::cpu
