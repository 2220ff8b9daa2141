#include "server/metrics/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>

#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

namespace ternd {
namespace {

using prometheus::Labels;

// Seconds: from a launch on a GPU to a stack of blocks on a small CPU.
constexpr double kStageBuckets[] = {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.02,
                                    0.05, 0.1,  0.3,  1,    3,    10,   30,   100};

std::string Name(Fallback::Reason reason) {
  if (reason == Fallback::Reason::kNoGpu) return "no_gpu";
  return reason == Fallback::Reason::kUnsupported ? "unsupported" : "weights_too_large";
}

// Reads the engine at each scrape, so that the engine need not know of metrics.
class EngineCollector final : public prometheus::Collectable {
 public:
  explicit EngineCollector(const Engine& engine) : engine_(engine) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    prometheus::Registry snapshot;
    Labels labels;
    auto add = [&](auto builder, const char* name, const char* help, int64_t value) {
      auto& family = builder.Name(name).Help(help).Register(snapshot);
      family.Add(labels).Increment(static_cast<double>(value));
    };
    auto gauge = [&](auto... args) { add(prometheus::BuildGauge(), args...); };
    auto counter = [&](auto... args) { add(prometheus::BuildCounter(), args...); };

    const WeightStore::Stats store = engine_.store().stats();
    gauge("ternd_store_weights", "Weights that have a handle.", store.weights);
    gauge("ternd_store_holds", "Holds on those weights.", store.holds);
    gauge("ternd_store_models", "Loaded models.", std::ssize(engine_.models().List()));
    gauge("ternd_store_bytes", "Host memory taken by stored weights.", store.budget.used_bytes);
    gauge("ternd_store_limit_bytes", "Budget for stored weights.", store.budget.limit_bytes);
    counter("ternd_store_reclaimed_holds_total", "Stale holds dropped to make room.",
            store.reclaimed_holds);

    for (const auto& [device, weights, calls] : engine_.devices()) {
      labels = {{"device", device.info().id}};
      gauge("ternd_queue_depth", "Calls waiting for a worker.", calls.queued);
      gauge("ternd_running_calls", "Calls on a worker.", calls.running);
      gauge("ternd_admitted_bytes", "Requests and results of waiting and running calls.",
            calls.bytes);
      gauge("ternd_resident_bytes", "Memory taken by resident weights.", weights.budget.used_bytes);
      gauge("ternd_resident_limit_bytes", "Budget for resident weights.",
            weights.budget.limit_bytes);
      counter("ternd_resident_hits_total", "Weights that a call found resident.", weights.hits);
      counter("ternd_resident_misses_total", "Weights that a call had to load.", weights.misses);
      counter("ternd_resident_evictions_total", "Idle weights that made way for others.",
              weights.evictions);
      gauge("ternd_device_memory_bytes", "All the device's memory.", device.info().memory_bytes);
      if (const absl::StatusOr<int64_t> free = device.FreeMemory(); free.ok()) {
        gauge("ternd_device_memory_free_bytes", "Memory that any process could take.", *free);
      }
    }
    return snapshot.Collect();
  }

 private:
  const Engine& engine_;
};

}  // namespace

struct Metrics::State {
  std::shared_ptr<EngineCollector> engine;
  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  prometheus::Family<prometheus::Counter>& calls =
      prometheus::BuildCounter()
          .Name("ternd_calls_total")
          .Help("Finished calls, by method, status code and device.")
          .Register(*registry);
  prometheus::Family<prometheus::Counter>& fallbacks =
      prometheus::BuildCounter()
          .Name("ternd_fallbacks_total")
          .Help("Calls that the CPU took in the place of a GPU.")
          .Register(*registry);
  prometheus::Family<prometheus::Histogram>& stages =
      prometheus::BuildHistogram()
          .Name("ternd_stage_duration_seconds")
          .Help("Time in each stage of the compute calls that succeeded.")
          .Register(*registry);
  std::optional<prometheus::Exposer> exposer;
};

Metrics::Metrics(const Engine& engine)
    : state_(std::make_unique<State>(std::make_shared<EngineCollector>(engine))) {}

Metrics::~Metrics() = default;

absl::StatusOr<int> Metrics::Listen(const std::string& address) {
  try {
    state_->exposer.emplace(address);
  } catch (const std::exception&) {  // Its text only guesses at the cause.
    return absl::UnavailableError(absl::StrFormat(
        "cannot serve metrics on %s; the address must be HOST:PORT and not in use", address));
  }
  state_->exposer->RegisterCollectable(state_->registry);
  state_->exposer->RegisterCollectable(state_->engine);
  return state_->exposer->GetListeningPorts().front();
}

void Metrics::Record(std::string_view method, const Outcome& outcome) {
  const Placement& placement = outcome.placement;
  const bool was_placed = !placement.device.empty();
  auto labels_with = [&](const char* name, std::string value) {
    return Labels{{"method", std::string(method)},
                  {"device", was_placed ? placement.device : "none"},
                  {name, std::move(value)}};
  };

  state_->calls.Add(labels_with("code", absl::StatusCodeToString(outcome.status.code())))
      .Increment();
  if (placement.fallback) {
    state_->fallbacks.Add(labels_with("reason", Name(placement.fallback->reason))).Increment();
  }
  if (!was_placed || !outcome.status.ok()) return;

  const StageTimes& times = outcome.times;
  const prometheus::Histogram::BucketBoundaries buckets(std::begin(kStageBuckets),
                                                        std::end(kStageBuckets));
  for (const auto& [stage, time] : {std::pair("queue", times.queue),
                                    {"weights", times.weights},
                                    {"upload", times.upload},
                                    {"compute", times.compute},
                                    {"download", times.download}}) {
    state_->stages.Add(labels_with("stage", stage), buckets).Observe(time.count());
  }
}

}  // namespace ternd
