#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>

#include "hwy/cache_control.h"
#include "kernels/core/portable.h"

namespace ternd::cpu {
namespace {

// Longer than the gap between two steps of a call, in which sleeping would cost more than it saves.
constexpr std::chrono::microseconds kSpinTime{200};

// Some ten microseconds of element-wise work.
constexpr int64_t kValuesPerTask = int64_t{1} << 15;

// Returns the first value of `word` that is seen to differ from `old`.
uint32_t AwaitChange(const std::atomic<uint32_t>& word, uint32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (word == old && std::chrono::steady_clock::now() < deadline) hwy::Pause();
  word.wait(old);
  return word;
}

}  // namespace

struct ThreadPool::Loop {
  void Drain(int thread) {
    for (int64_t index = next++; index < count; index = next++) task(index, thread);
  }

  int64_t count;
  Task task;
  std::atomic<int64_t> next = 0;
};

ThreadPool::ThreadPool(int threads) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back(&ThreadPool::Work, this, thread);
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++signals_;
  signals_.notify_all();
}

void ThreadPool::ForEach(int64_t count, Task task) {
  Loop loop{count, task};
  if (count <= 1 || workers_.empty()) {
    loop.Drain(0);
    return;
  }
  const std::scoped_lock lock(turn_);
  loop_ = &loop;
  ++signals_;
  signals_.notify_all();
  loop.Drain(0);
  // A worker that has not arrived yet is not waited for, which matters on a busy machine.
  loop_ = nullptr;
  for (uint32_t visitors = visitors_; visitors != 0;) visitors = AwaitChange(visitors_, visitors);
}

void ThreadPool::ForEachRow(int64_t rows, int64_t columns, Task task) {
  const int64_t run = CeilDiv(kValuesPerTask, columns);
  ForEach(CeilDiv(rows, run), [&](int64_t index, int thread) {
    for (int64_t row = index * run; row < std::min(rows, (index + 1) * run); ++row) {
      task(row, thread);
    }
  });
}

void ThreadPool::Work(int thread) {
  for (uint32_t seen = AwaitChange(signals_, 0); !stopping_; seen = AwaitChange(signals_, seen)) {
    ++visitors_;
    if (Loop* const loop = loop_) loop->Drain(thread);
    if (--visitors_ == 0) visitors_.notify_one();
  }
}

}  // namespace ternd::cpu
