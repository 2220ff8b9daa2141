#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/cpp/options.h"
#include "ternd/v1/service.grpc.pb.h"

namespace ternd::client {

// What every call of a client shares: the channel, and the token. Thread-safe.
class Connection {
 public:
  using Stub = v1::TerndService::Stub;

  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& address,
                                                          const ConnectOptions& options);

  // Runs `attempt`, which makes one whole call with the stub and the context.
  template <class Attempt>
  absl::Status Call(absl::Duration timeout, const Attempt& attempt) {
    grpc::ClientContext context;
    Prepare(context, absl::Now() + timeout);
    const grpc::Status status = attempt(stub_, context);
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

 private:
  Connection(const std::shared_ptr<grpc::Channel>& channel, std::string token);

  void Prepare(grpc::ClientContext& context, absl::Time deadline) const;

  Stub stub_;
  const std::string token_;
};

}  // namespace ternd::client
