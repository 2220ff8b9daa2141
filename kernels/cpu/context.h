#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/core/workspace.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/thread_pool.h"

namespace ternd::cpu {

// An array for each thread of a pool.
template <class T>
struct PerThread {
  T* data;
  int64_t stride;

  T* operator[](int thread) const { return data + thread * stride; }
};

// What a backend lends to its steps.
struct Context {
  template <class T>
  absl::StatusOr<PerThread<T>> NewScratch(int64_t count) {
    const int64_t stride = RoundUp(count, kBufferAlignment / sizeof(T));
    ABSL_ASSIGN_OR_RETURN(T* const data, workspace.NewArray<T>(stride * pool.threads()));
    return PerThread<T>{data, stride};
  }

  // Writes part of a result, from any thread.
  void Store(const float* values, int64_t count, DType dtype, std::byte* to) {
    if (!Narrow(values, count, dtype, to)) overflowed.store(true, std::memory_order_relaxed);
  }

  ThreadPool& pool;
  Workspace workspace;
  std::atomic<bool> overflowed = false;  // A result since the last Wait() did not fit F16.
};

}  // namespace ternd::cpu
