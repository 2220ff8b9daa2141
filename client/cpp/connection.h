#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/options.h"
#include "ternd/v1/service.grpc.pb.h"

namespace ternd::client {

// What every call of a client shares: the channel, the token and the retries. Thread-safe.
class Connection {
 public:
  using Stub = v1::TerndService::Stub;

  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& address,
                                                          const ConnectOptions& options);

  // Makes one whole call with the stub and the context.
  using Attempt = absl::FunctionRef<grpc::Status(Stub&, grpc::ClientContext&)>;

  // Runs `attempt`, and again after growing pauses while the server says that it is busy.
  absl::Status Call(absl::Duration timeout, Attempt attempt);

 private:
  Connection(const std::shared_ptr<grpc::Channel>& channel, std::string token, bool retry);

  Stub stub_;
  const std::string token_;
  const bool retry_;
};

}  // namespace ternd::client
