#include "server/engine/engine.h"

#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "server/engine/execute.h"

namespace ternd {
namespace {

// The precision in which the cache's device would run `call`. Returns Unimplemented or
// ResourceExhausted if it never could.
absl::StatusOr<Precision> ChoosePrecision(Call& call, const ResidentCache& cache) {
  const Device& device = cache.device();
  ABSL_RETURN_IF_ERROR(call.CheckSupport(device.info()));
  // Where 8-bit copies do not fit but 2-bit ones do, staying accurate beats leaving the device.
  if (call.ChoosePrecision(device, call.wanted_precision) == Precision::kFast &&
      cache.CheckFit(call.leases(), Precision::kFast).ok()) {
    return Precision::kFast;
  }
  ABSL_RETURN_IF_ERROR(cache.CheckFit(call.leases(), Precision::kAccurate));
  return call.ChoosePrecision(device, Precision::kAccurate);
}

Fallback FallbackFor(const absl::Status& refusal) {
  return {absl::IsResourceExhausted(refusal) ? Fallback::Reason::kWeightsTooLarge
                                             : Fallback::Reason::kUnsupported,
          std::string(refusal.message())};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Start(Setup setup) {
  std::unique_ptr<Engine> engine(new Engine(std::move(setup)));
  for (const DeviceSetup& device : engine->setup_.devices) {
    std::vector<std::unique_ptr<Backend>> backends(device.workers);
    for (std::unique_ptr<Backend>& backend : backends) {
      ABSL_ASSIGN_OR_RETURN(backend, device.device->NewBackend());
    }
    engine->lanes_.push_back(
        {engine->store_.AddDevice(*device.device, device.weight_bytes),
         std::make_unique<WorkerPool>(std::move(backends), engine->setup_.max_queued_calls)});
  }
  return engine;
}

absl::Status Engine::Submit(std::unique_ptr<Call> call, Done done) {
  auto lane = lanes_.begin();
  std::optional<Fallback> fallback = setup_.fallback;
  absl::StatusOr<Precision> precision = ChoosePrecision(*call, lane->cache);
  while (!precision.ok()) {
    if (++lane == lanes_.end()) return precision.status();
    fallback = FallbackFor(precision.status());
    precision = ChoosePrecision(*call, lane->cache);
  }

  const std::string& device = lane->cache.device().info().id;
  auto task = [call = std::move(call), done = std::move(done), &cache = lane->cache,
               placement = Placement{device, *precision, std::move(fallback)},
               queued_at = std::chrono::steady_clock::now()](Backend& backend) mutable {
    Outcome outcome = Execute(*call, std::move(placement), queued_at, cache, backend);
    return [done = std::move(done), outcome = std::move(outcome)]() mutable {
      std::move(done)(std::move(outcome));
    };
  };
  if (lane->workers->TrySubmit(std::move(task))) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s already has %d calls waiting; try again later", device, setup_.max_queued_calls));
}

std::vector<Engine::DeviceState> Engine::devices() const {
  std::vector<DeviceState> states;
  states.reserve(lanes_.size());
  for (const Lane& lane : lanes_) {
    states.push_back({lane.cache.device(), lane.cache.stats(), lane.workers->stats()});
  }
  return states;
}

}  // namespace ternd
