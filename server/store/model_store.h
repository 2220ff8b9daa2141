#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/store/stored_model.h"
#include "server/store/weight_store.h"

namespace ternd {

// The models that have been loaded from a folder. As with weights, a handle works while its model
// has a hold, and a full store reclaims the holds on a model that has long been unused.
// Thread-safe.
class ModelStore {
 public:
  struct Request {
    std::string name;
    bool permanent = false;  // The model stays for as long as the server runs.
    std::function<bool()> is_abandoned = [] { return false; };
  };

  struct Listing {
    std::string name;
    std::shared_ptr<const StoredModel> model;
    int64_t holds;
  };

  struct Receipt {
    Listing listing;
    std::string hold;
  };

  // `weights` must outlive this. With no `folder`, nothing can be loaded.
  ModelStore(std::filesystem::path folder, WeightStore& weights);
  ~ModelStore();

  // Adds a hold. It takes seconds, unless that model is loaded and its files have not changed.
  absl::StatusOr<Receipt> Load(const Request& request);

  // Each returns NotFound for a name that was never given out or no longer stands.
  absl::StatusOr<std::shared_ptr<const StoredModel>> Find(std::string_view handle);
  absl::Status Release(std::string_view hold);

  // In the order in which they were loaded.
  std::vector<Listing> List() const;

 private:
  struct Entry {
    std::string name, version;
    std::shared_ptr<const StoredModel> model;
    absl::flat_hash_set<std::string> holds;
    bool permanent = false;
    WeightStore::Clock::time_point last_use;
  };

  // Needs `mutex_`.
  absl::StatusOr<Receipt> AddHold(Entry& entry, const Request& request, std::string hold);

  // Drops the model that has been stale for longest, or returns false if none is.
  bool ReclaimOne();

  const std::filesystem::path folder_;
  WeightStore& weights_;

  mutable std::mutex mutex_;  // Taken before the weights' own.
  std::list<Entry> entries_;  // Guarded by `mutex_`.
};

}  // namespace ternd
