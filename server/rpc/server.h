#pragma once

#include <atomic>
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
    absl::Duration drain_delay, drain_timeout;
  };

  // `engine` and `metrics` must outlive the server. Fails if the address is in use. The server is
  // alive but not ready: it answers probes, and refuses to compute or load.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Options& options, Engine& engine,
                                                          Metrics& metrics);
  ~RpcServer();

  void BecomeReady();

  // Fails liveness and readiness, for good. Thread-safe.
  void FailProbes();

  // Turns readiness off and serves on for `drain_delay`. Then it refuses new calls, gives the
  // others `drain_timeout` to finish, and cancels what is left.
  void Drain();

  int port() const { return port_; }

 private:
  explicit RpcServer(Options options);

  void SetReadiness(bool ready);

  const Options options_;
  std::atomic<bool> started_ = false;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
};

}  // namespace ternd
