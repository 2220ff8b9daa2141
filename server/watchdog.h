#pragma once

#include <thread>

#include "absl/synchronization/notification.h"
#include "server/engine/engine.h"
#include "server/rpc/server.h"

namespace ternd {

// While it lives, an engine that is beyond repair fails the server's probes and ends the process
// with status 1. Only a new process gets a working CUDA context, or frees a stuck worker.
class Watchdog {
 public:
  Watchdog(Engine& engine, RpcServer& server);
  ~Watchdog() { stopped_.Notify(); }

 private:
  absl::Notification stopped_;
  std::jthread thread_;
};

}  // namespace ternd
