#pragma once

#include <grpcpp/support/status.h>

#include <string>
#include <string_view>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "server/engine/outcome.h"
#include "server/metrics/metrics.h"

namespace ternd {

// Ends every call: counts it, logs it if it failed, and returns the status to send.
inline grpc::Status Conclude(std::string_view method, const Outcome& outcome, Metrics& metrics) {
  metrics.Record(method, outcome);
  const absl::Status& status = outcome.status;
  LOG_IF(INFO, !status.ok()) << method << " failed with " << status.code() << ": "
                             << absl::CHexEscape(status.message());
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace ternd
