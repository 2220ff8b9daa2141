#pragma once

#include <grpcpp/impl/service_type.h>

#include <atomic>
#include <memory>

#include "server/engine/engine.h"
#include "server/metrics/metrics.h"

namespace ternd {

// ternd.v1.TerndService. It refuses to compute or load until `started`. The arguments must outlive
// it.
std::unique_ptr<grpc::Service> NewTerndService(Engine& engine, Metrics& metrics,
                                               const std::atomic<bool>& started);

}  // namespace ternd
