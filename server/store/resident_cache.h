#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/core/device.h"
#include "server/store/stored_weight.h"

namespace ternd {

// One device's copies of stored weights, one for each precision in use, within a byte budget. The
// idle copy that was used longest ago makes way for a new one. Thread-safe.
class ResidentCache {
 private:
  struct Copy {
    std::unique_ptr<ResidentWeight> resident;
    int64_t bytes = 0;
    int pins = 0;
    uint64_t last_use = 0;
  };

 public:
  // Keeps a call's copies on the device. It must end before the leases on their weights do.
  class Pins {
   public:
    Pins(Pins&& other) noexcept = default;
    Pins& operator=(Pins&&) = delete;
    ~Pins();

    // In the order in which Pin() was given the weights.
    const ResidentWeight& operator[](size_t index) const { return *copies_[index]->resident; }

   private:
    friend class ResidentCache;
    Pins(ResidentCache& cache, size_t count) : cache_(cache), copies_(count) {}

    ResidentCache& cache_;
    std::vector<Copy*> copies_;  // Null until pinned.
  };

  struct Stats {
    Budget budget;
    int64_t hits = 0, misses = 0, evictions = 0;
  };

  ResidentCache(Device& device, int64_t limit_bytes)
      : device_(device), stats_{.budget = {.limit_bytes = limit_bytes}} {}

  Device& device() const { return device_; }

  // Returns ResourceExhausted if these weights together exceed the whole budget.
  absl::Status CheckFit(absl::Span<const WeightLease> weights, Precision precision) const;

  // Makes all the weights resident at once. Waits while other calls' pins leave no room.
  absl::StatusOr<Pins> Pin(absl::Span<const WeightLease> weights, Precision precision);

  // Frees the copies of a weight that is about to be destroyed.
  void Forget(const StoredWeight& weight);

  // The size of each copy of `weight`.
  std::map<Precision, int64_t> CopiesOf(const StoredWeight& weight) const;

  Stats stats() const;

 private:
  using Key = std::pair<const StoredWeight*, Precision>;
  using Copies = std::map<Key, Copy>;

  // These need `load_mutex_`, and take `mutex_`.
  absl::StatusOr<Copy*> Load(const StoredWeight& weight, Precision precision);  // Pins it too.
  void MakeRoom(int64_t bytes);
  bool EvictOne();  // False if no copy is idle.

  // These need `mutex_`.
  Copy* TryPin(const Key& key);  // Null if there is no such copy.
  Copies::iterator OldestIdle();
  Copies::node_type Remove(Copies::iterator copy);

  Device& device_;

  // Only the call that has this waits with pins in hand, so no two calls wait for each other.
  std::mutex load_mutex_;

  mutable std::mutex mutex_;  // Guards all that follows. Taken after `load_mutex_`.
  std::condition_variable room_changed_;
  Copies copies_;
  Stats stats_;
  uint64_t clock_ = 0;
  bool short_of_room_ = false;  // A load is waiting, and new calls line up behind it.
};

}  // namespace ternd
