#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/engine/outcome.h"

namespace ternd {

// Counts calls, and serves the counts and the engine's state to Prometheus. Thread-safe.
class Metrics {
 public:
  // `engine` must outlive this.
  explicit Metrics(const Engine& engine);
  ~Metrics();

  // Serves /metrics on `address`, HOST:PORT, and returns the port. At most once.
  absl::StatusOr<int> Listen(const std::string& address);

  // `method` becomes a label, so it must not come from a client.
  void Record(std::string_view method, const Outcome& outcome);

 private:
  struct State;  // Keeps Prometheus's headers out of this one.

  std::unique_ptr<State> state_;
};

}  // namespace ternd
