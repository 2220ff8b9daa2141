#include "server/engine/execute.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "server/guarded.h"

namespace ternd {
namespace {

using Clock = std::chrono::steady_clock;

absl::Status RunStages(Call& call, Clock::time_point queued_at, ResidentCache& cache,
                       Backend& backend, Outcome& outcome) {
  auto lap = [start = queued_at]() mutable {
    const Clock::time_point now = Clock::now();
    return now - std::exchange(start, now);
  };
  if (call.is_abandoned()) return absl::CancelledError("the caller left before the call's turn");
  outcome.times.queue = lap();

  const Precision precision = outcome.placement.precision;
  ABSL_ASSIGN_OR_RETURN(const ResidentCache::Pins pins, cache.Pin(call.leases(), precision));
  for (size_t i = 0; i < call.weights().size(); ++i) call.weights()[i]->resident = &pins[i];
  outcome.times.weights = lap();

  // After a failure, steps that were already queued still use the pins and the workspace.
  absl::Cleanup drain = [&] { backend.Wait().IgnoreError(); };

  for (const Call::Input& input : call.inputs()) {
    ABSL_RETURN_IF_ERROR(backend.Upload(input.bytes, *input.tensor));
  }
  ABSL_RETURN_IF_ERROR(backend.Wait());
  outcome.times.upload = lap();

  ABSL_ASSIGN_OR_RETURN(const Tensor result, call.Run(backend));
  ABSL_RETURN_IF_ERROR(backend.Wait());
  outcome.times.compute = lap();

  ABSL_ASSIGN_OR_RETURN(outcome.bytes, backend.Download(result));
  outcome.shape = result.shape;
  outcome.dtype = result.dtype;
  ABSL_RETURN_IF_ERROR(call.finish(outcome));
  outcome.times.download = lap();

  std::move(drain).Cancel();
  return absl::OkStatus();
}

}  // namespace

Outcome Execute(Call& call, Placement placement, Clock::time_point queued_at, ResidentCache& cache,
                WatchedBackend& backend) {
  Outcome outcome{.placement = std::move(placement)};
  backend.StopWhen(call.is_abandoned);
  outcome.status = Guarded([&] { return RunStages(call, queued_at, cache, backend, outcome); });
  backend.StopWhen(nullptr);
  if (absl::IsResourceExhausted(outcome.status)) {
    // Otherwise the workspace would keep, and ask again for, what this call did get.
    backend.workspace().Release();
  } else {
    backend.workspace().Reset();
  }
  return outcome;
}

}  // namespace ternd
