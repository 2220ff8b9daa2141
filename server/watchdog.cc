#include "server/watchdog.h"

#include <cstdlib>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace ternd {
namespace {

constexpr absl::Duration kPeriod = absl::Milliseconds(100);
// For replies and health updates to reach their callers.
constexpr absl::Duration kLastWords = absl::Seconds(1);

[[noreturn]] void Die(const absl::Status& fault, RpcServer& server) {
  server.FailProbes();
  LOG(ERROR) << fault.message() << "; exiting";
  absl::SleepFor(kLastWords);
  std::_Exit(EXIT_FAILURE);  // Destructors would wait for the device.
}

}  // namespace

Watchdog::Watchdog(Engine& engine, RpcServer& server)
    : thread_([this, &engine, &server] {
        for (bool last = false; !last;) {
          last = stopped_.WaitForNotificationWithTimeout(kPeriod);
          if (const absl::Status health = engine.CheckHealth(); !health.ok()) Die(health, server);
        }
      }) {}

}  // namespace ternd
