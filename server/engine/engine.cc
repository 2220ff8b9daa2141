#include "server/engine/engine.h"

#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "server/engine/execute.h"
#include "server/guarded.h"
#include "server/models/diffusion.h"
#include "server/models/vae_decoder.h"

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
  const WorkerPool::Limits limits{engine->setup_.max_queued_calls,
                                  engine->setup_.max_admitted_bytes};
  for (const DeviceSetup& device : engine->setup_.devices) {
    std::vector<std::unique_ptr<Backend>> backends(device.workers);
    for (std::unique_ptr<Backend>& backend : backends) {
      ABSL_ASSIGN_OR_RETURN(backend, device.device->NewBackend());
    }
    engine->lanes_.push_back(
        {engine->store_.AddDevice(*device.device, device.weight_bytes),
         std::make_unique<WorkerPool>(device.device->info().id, std::move(backends), limits)});
  }
  // A pool's worker has a backend, though loading uses none.
  std::vector<std::unique_ptr<Backend>> idle(1);
  ABSL_ASSIGN_OR_RETURN(idle[0], engine->setup_.devices.back().device->NewBackend());
  engine->loader_ = std::make_unique<WorkerPool>("the loader of models", std::move(idle), limits);
  return engine;
}

absl::StatusOr<Engine::Lane*> Engine::Place(Call& call, Placement& placement) {
  auto lane = lanes_.begin();
  std::optional<Fallback> fallback = setup_.fallback;
  absl::StatusOr<Precision> precision = ChoosePrecision(call, lane->cache);
  while (!precision.ok()) {
    if (++lane == lanes_.end()) return precision.status();
    fallback = FallbackFor(precision.status());
    precision = ChoosePrecision(call, lane->cache);
  }
  placement = {lane->cache.device().info().id, *precision, std::move(fallback)};
  return &*lane;
}

absl::Status Engine::Submit(std::unique_ptr<Call> call, Done done) {
  ABSL_RETURN_IF_ERROR(fault());
  Placement placement;
  ABSL_ASSIGN_OR_RETURN(Lane* const lane, Place(*call, placement));
  ABSL_ASSIGN_OR_RETURN(const Shape result, call->ResultShape());
  const int64_t bytes = call->request_bytes + Tensor{call->out_dtype, result}.bytes();
  auto task = [this, call = std::move(call), done = std::move(done), &cache = lane->cache,
               placement,
               queued_at = std::chrono::steady_clock::now()](WatchedBackend& backend) mutable {
    Outcome outcome = Run(*call, std::move(placement), queued_at, cache, backend);
    return [done = std::move(done), outcome = std::move(outcome)]() mutable {
      std::move(done)(std::move(outcome));
    };
  };
  return lane->workers->Submit(std::move(task), bytes);
}

Outcome Engine::Run(Call& call, Placement placement,
                    std::chrono::steady_clock::time_point queued_at, ResidentCache& cache,
                    WatchedBackend& backend) {
  if (absl::Status earlier = fault(); !earlier.ok())
    return {std::move(earlier), std::move(placement)};
  Outcome outcome = Execute(call, std::move(placement), queued_at, cache, backend);
  if (outcome.status.ok()) return outcome;
  // The backend is idle now. An error that it still reports, such as CUDA's illegal address, will
  // fail every later call too.
  if (const absl::Status idle = backend.Wait(); absl::IsInternal(idle)) {
    Fail(absl::StrFormat("%s has failed: %s", outcome.placement.device, idle.message()));
    outcome.status = fault();
  }
  return outcome;
}

absl::StatusOr<ModelStore::Receipt> Engine::Load(const ModelStore::Request& request) {
  ABSL_ASSIGN_OR_RETURN(ModelStore::Receipt receipt, models_.Load(request));
  const StoredModel& model = *receipt.listing.model;
  // These two never run, and have only what placing them needs.
  OpCall<DitForwardOp> forward;
  forward.op.text.shape = *Shape::Make("text", {1, model.config.text_channels});
  forward.Bind(model, forward.op.model);
  MakeResident(forward);
  if (model.decoder != nullptr) {
    OpCall<VaeDecodeOp> decode;
    decode.op.vae = model.decoder->decoder;
    decode.Bind(model.decoder, decode.op.weight);
    MakeResident(decode);
  }
  return receipt;
}

// A failure is left for the first real call, which tries again and can report it.
void Engine::MakeResident(Call& call) {
  Guarded([&]() -> absl::Status {
    Placement placement;
    ABSL_ASSIGN_OR_RETURN(Lane* const lane, Place(call, placement));
    return lane->cache.Pin(call.leases(), placement.precision).status();
  }).IgnoreError();
}

absl::Status Engine::SubmitLoad(ModelStore::Request request, Loaded done) {
  ABSL_RETURN_IF_ERROR(fault());
  auto task = [this, request = std::move(request), done = std::move(done)](Backend&) mutable {
    return [done = std::move(done), receipt = Guarded([&] { return Load(request); })]() mutable {
      std::move(done)(std::move(receipt));
    };
  };
  return loader_->Submit(std::move(task), /*bytes=*/0);
}

absl::Status Engine::CheckHealth() {
  for (const DeviceState& state : devices()) {
    if (state.calls.longest_step <= setup_.stuck_timeout) continue;
    Fail(absl::StrFormat("a worker of %s is stuck: one step has taken over %v",
                         state.device.info().id, absl::FromChrono(setup_.stuck_timeout)));
  }
  return fault();
}

void Engine::Fail(std::string_view why) {
  const std::scoped_lock lock(fault_mutex_);
  fault_.Update(absl::UnavailableError(why));
}

absl::Status Engine::fault() const {
  const std::scoped_lock lock(fault_mutex_);
  return fault_;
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
