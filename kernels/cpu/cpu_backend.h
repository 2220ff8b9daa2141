#pragma once

#include <memory>

#include "kernels/core/backend.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/cpu/thread_pool.h"

namespace ternd::cpu {

// Each step has run, on `pool`, by the time it returns. Downloads borrow from `results`.
std::unique_ptr<Backend> NewCpuBackend(ThreadPool& pool, std::shared_ptr<BufferPool> results);

}  // namespace ternd::cpu
