#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace ternd {

// Owns a run of host, pinned or device memory.
using Buffer = std::unique_ptr<std::byte, void (*)(std::byte*)>;

// Every buffer starts on a multiple of this, which suits vector loads and TMA alike.
inline constexpr int64_t kBufferAlignment = 256;

// Returns uninitialised memory of one kind, or ResourceExhausted.
using Allocator = absl::StatusOr<Buffer> (*)(int64_t bytes);

}  // namespace ternd
