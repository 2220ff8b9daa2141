#pragma once

#include "absl/status/status.h"
#include "server/engine/engine.h"

namespace ternd {

// Takes a small attention call through an idle engine, which shows that its preferred device can
// copy and compute before any caller depends on it.
absl::Status WarmUp(Engine& engine);

}  // namespace ternd
