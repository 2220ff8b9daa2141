#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/core/device.h"
#include "kernels/formats/host_weight.h"
#include "server/store/resident_cache.h"
#include "server/store/stored_weight.h"

namespace ternd {

// Weights by handle, within a budget of host memory. A handle works while the weight has
// a hold; the memory goes, from the host and every device, when it has no lease either.
// Thread-safe, and must outlive its leases and uploads.
class WeightStore {
 public:
  using Clock = std::chrono::steady_clock;

  struct Limits {
    int64_t host_bytes = 0;
    // When the store is full, a weight that has been unused for this long loses its holds.
    Clock::duration hold_timeout = std::chrono::hours(1);
    // Bounds the bookkeeping, which `host_bytes` does not count.
    int64_t holds = int64_t{1} << 20;
  };

  // What an upload returns.
  struct Receipt {
    std::string handle, hold;
  };

  struct Listing {
    struct Copy {
      std::string device;
      Precision precision;
      int64_t bytes;
    };

    std::string handle;
    WeightType type;
    int64_t holds;
    std::vector<Copy> copies;
  };

  struct Stats {
    Budget budget;
    int64_t weights = 0, holds = 0, reclaimed_holds = 0;
  };

  explicit WeightStore(const Limits& limits) : limits_(limits) {}

  // Lets weights become resident on `device`. Comes before any other call.
  ResidentCache& AddDevice(Device& device, int64_t limit_bytes);

  // When the store is full it calls `reclaim`, which may release holds and says whether it did.
  // No other call may be under way.
  void SetReclaimer(std::function<bool()> reclaim) { reclaim_ = std::move(reclaim); }

  // Stores `weight` unless its handle is known, adds a hold, and leases it if asked. Returns
  // ResourceExhausted if not even reclaiming stale holds makes room.
  absl::StatusOr<Receipt> Add(StoredWeight weight, WeightLease* lease = nullptr);

  // The same for what clients cannot name: it takes no hold, and goes with its last lease.
  absl::StatusOr<WeightLease> AddUnlisted(StoredWeight weight);

  // Each returns NotFound for a name that was never given out or no longer stands.
  absl::StatusOr<WeightLease> Lease(std::string_view handle);
  absl::Status Release(std::string_view hold);

  // Whether nobody has added or leased that weight for `hold_timeout`.
  bool IsStale(std::string_view handle) const;

  // In the order of their handles.
  std::vector<Listing> List() const;

  Stats stats() const;
  const Limits& limits() const { return limits_; }

 private:
  friend class WeightUpload;

  struct Entry {
    WeightLease weight;
    int64_t holds = 0;
    Clock::time_point last_use;
  };

  // As Add(), but it reclaims no more than the holds on weights.
  absl::StatusOr<Receipt> TryAdd(StoredWeight& weight, WeightLease* lease);

  // Calls `attempt` until the store has room for it, or `reclaim_` has no more to give.
  template <class Attempt>
  auto WithRoom(const Attempt& attempt);

  // Needs `mutex_`. Leaves room for one more hold and `bytes`, once the result is destroyed.
  absl::StatusOr<std::vector<WeightLease>> MakeRoom(int64_t bytes, std::string_view spared);

  // The first lease on `weight`, which counts in `used_bytes_` until the last one ends.
  WeightLease Admit(StoredWeight weight);

  const Limits limits_;
  std::function<bool()> reclaim_;
  // So that no thread gives up while another is still freeing what it has reclaimed.
  std::mutex reclaim_mutex_;
  std::deque<ResidentCache> caches_;
  std::atomic<int64_t> used_bytes_ = 0;
  std::atomic<int64_t> arriving_bytes_ = 0;  // Of uploads in progress.

  mutable std::mutex mutex_;                                 // Guards all that follows.
  std::map<std::string, Entry, std::less<>> entries_;        // By handle.
  absl::flat_hash_map<std::string, std::string> handle_of_;  // By hold.
  int64_t reclaimed_holds_ = 0;
};

}  // namespace ternd
