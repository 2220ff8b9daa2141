#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/core/allocator.h"

// What the CPU backend asks of Linux.
namespace ternd::cpu {

// An Allocator.
absl::StatusOr<Buffer> AllocateHost(int64_t bytes);

int64_t TotalMemory();

// Includes the caches that the kernel would give up.
absl::StatusOr<int64_t> AvailableMemory();

// Those that this process may run on.
int UsableCores();

std::string ProcessorName();

}  // namespace ternd::cpu
