#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/access.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace ternd {

// Serves ternd.v1, health and reflection on one address.
class RpcServer {
 public:
  struct Options {
    std::string address;
    Access access;
    int64_t max_request_bytes = 0;
    absl::Duration drain_timeout;
  };

  // `engine` and `metrics` must outlive the server. Fails if the address is in use.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Options& options, Engine& engine,
                                                          Metrics& metrics);

  // Refuses new calls, gives the others `drain_timeout` to finish, and cancels what is left.
  ~RpcServer();

  int port() const { return port_; }

 private:
  explicit RpcServer(absl::Duration drain_timeout);

  const absl::Duration drain_timeout_;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
};

}  // namespace ternd
