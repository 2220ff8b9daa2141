#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/metrics/metrics.h"

namespace grpc {
class ServerCredentials;
}  // namespace grpc

namespace ternd {

// Who may call, as the flags of the same names say. Each string is a file's path, or empty.
struct Access {
  std::string tls_cert, tls_key, tls_client_ca, token_file;
  bool allow_unauthenticated = false;
};

// Credentials that enforce `access` on every service but health, before a call's handler runs.
// Fails if a file is unusable, or if `access` would leave `address` open by accident. `metrics`
// must outlive the result.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> NewCredentials(const Access& access,
                                                                        std::string_view address,
                                                                        Metrics& metrics);

}  // namespace ternd
