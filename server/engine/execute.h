#pragma once

#include <chrono>

#include "server/engine/call.h"
#include "server/engine/outcome.h"
#include "server/engine/watched_backend.h"
#include "server/store/resident_cache.h"

namespace ternd {

// Takes a valid call through its stages on a backend of the cache's device. Whatever happens, the
// backend is left idle and ready for the next call.
Outcome Execute(Call& call, Placement placement, std::chrono::steady_clock::time_point queued_at,
                ResidentCache& cache, WatchedBackend& backend);

}  // namespace ternd
