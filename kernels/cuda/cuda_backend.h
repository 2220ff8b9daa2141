#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/core/backend.h"
#include "kernels/core/buffer_pool.h"

namespace ternd::cuda {

// A backend with a stream of its own on GPU `device`. Downloads land in `results`, which is pinned.
absl::StatusOr<std::unique_ptr<Backend>> NewCudaBackend(int device, int multiprocessors,
                                                        std::shared_ptr<BufferPool> results);

}  // namespace ternd::cuda
