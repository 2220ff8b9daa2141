#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/engine/engine.h"
#include "server/metrics/metrics.h"

namespace ternd {

// ternd.v1.TerndService. Both arguments must outlive it.
std::unique_ptr<grpc::Service> NewTerndService(Engine& engine, Metrics& metrics);

}  // namespace ternd
