#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/device.h"
#include "server/engine/call.h"
#include "server/engine/outcome.h"
#include "server/engine/worker_pool.h"
#include "server/store/model_store.h"
#include "server/store/resident_cache.h"
#include "server/store/weight_store.h"

namespace ternd {

// Runs each call on the first of its devices that ever could. A busy device means waiting, never
// falling back. Thread-safe. Its destructor finishes the calls that it has accepted.
class Engine {
 public:
  struct DeviceSetup {
    std::unique_ptr<Device> device;
    int64_t weight_bytes = 0;  // The budget for resident weights.
    int workers = 1;
  };

  struct Setup {
    std::vector<DeviceSetup> devices;  // At least one, and the preferred one first.
    std::optional<Fallback> fallback;  // Set if the first one already stands in for a GPU.
    WeightStore::Limits store;
    int64_t max_queued_calls = 0;  // Per device, and for loading models.
    int64_t max_admitted_bytes = std::numeric_limits<int64_t>::max();          // Per device.
    std::chrono::nanoseconds stuck_timeout = std::chrono::nanoseconds::max();  // For one step.
    std::filesystem::path model_dir;
  };

  struct DeviceState {
    const Device& device;
    ResidentCache::Stats weights;
    WorkerPool::Stats calls;
  };

  using Done = absl::AnyInvocable<void(Outcome) &&>;
  using Loaded = absl::AnyInvocable<void(absl::StatusOr<ModelStore::Receipt>) &&>;

  static absl::StatusOr<std::unique_ptr<Engine>> Start(Setup setup);

  // Queues a valid call, and never blocks. `done` runs on a worker, after the call has let go of
  // its weights and its place. An error means that no device could run the call, that its device
  // has no room for it or that the engine has failed, and that `done` will not run.
  absl::Status Submit(std::unique_ptr<Call> call, Done done);

  // Loads a model, and makes it resident where its calls will run accurately, if there is room.
  absl::StatusOr<ModelStore::Receipt> Load(const ModelStore::Request& request);

  // Queues Load(), as Submit() does a call. Models load one at a time, beside the calls.
  absl::Status SubmitLoad(ModelStore::Request request, Loaded done);

  // Unavailable, for good, once a device has failed beyond repair or this has found a worker stuck.
  // No call starts after that.
  absl::Status CheckHealth();

  ModelStore& models() { return models_; }
  const ModelStore& models() const { return models_; }
  WeightStore& store() { return store_; }
  const WeightStore& store() const { return store_; }

  std::vector<DeviceState> devices() const;

 private:
  struct Lane {
    ResidentCache& cache;
    std::unique_ptr<WorkerPool> workers;
  };

  explicit Engine(Setup setup)
      : setup_(std::move(setup)), store_(setup_.store), models_(setup_.model_dir, store_) {}

  // Finds the device and precision for a call, as Submit() describes.
  absl::StatusOr<Lane*> Place(Call& call, Placement& placement);
  void MakeResident(Call& call);

  Outcome Run(Call& call, Placement placement, std::chrono::steady_clock::time_point queued_at,
              ResidentCache& cache, WatchedBackend& backend);
  void Fail(std::string_view why);
  absl::Status fault() const;

  mutable std::mutex fault_mutex_;
  absl::Status fault_;  // The first.

  // Each of these needs those before it for as long as it lives.
  const Setup setup_;
  WeightStore store_;
  ModelStore models_;
  std::vector<Lane> lanes_;
  std::unique_ptr<WorkerPool> loader_;
};

}  // namespace ternd
