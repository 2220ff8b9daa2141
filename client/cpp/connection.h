#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/holdings.h"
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

  // Runs `attempt`, and again if the server was busy or had lost something that the client holds.
  absl::Status Call(absl::Duration timeout, Attempt attempt);

  // As in Holdings.
  void Remember(const std::string& hold, Holdings::Recipe recipe);
  absl::Status Release(const std::string& hold, const Holdings::Drop& drop) {
    return holdings_.Release(hold, drop);
  }

 private:
  Connection(const std::shared_ptr<grpc::Channel>& channel, std::string token,
             const ConnectOptions& options);

  absl::Status CallWhenAdmitted(absl::Time deadline, Attempt attempt);

  Stub stub_;
  const std::string token_;
  const bool retry_, recover_;
  Holdings holdings_;
};

}  // namespace ternd::client
