#pragma once

#include <grpcpp/support/status.h>
#include <grpcpp/support/string_ref.h>

#include <map>
#include <string_view>

#include "server/engine/outcome.h"
#include "server/metrics/metrics.h"

namespace ternd {

// A request's metadata.
using Headers = std::multimap<grpc::string_ref, grpc::string_ref>;

// Empty if there is none of that name.
std::string_view Header(const Headers& headers, const char* name);

// Ends every call: counts it, and returns the status to send. A failure gets a line in the log,
// and a request id both there and in its message.
grpc::Status Conclude(std::string_view method, const Headers& headers, const Outcome& outcome,
                      Metrics& metrics);

}  // namespace ternd
