#include "server/store/model_store.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "server/store/names.h"

namespace ternd {

using Clock = WeightStore::Clock;

ModelStore::ModelStore(std::filesystem::path folder, WeightStore& weights)
    : folder_(std::move(folder)), weights_(weights) {
  weights_.SetReclaimer([this] { return ReclaimOne(); });
}

ModelStore::~ModelStore() { weights_.SetReclaimer(nullptr); }

absl::StatusOr<ModelStore::Receipt> ModelStore::Load(const Request& request) {
  if (folder_.empty()) {
    return absl::FailedPreconditionError("the server has no --model_dir to load models from");
  }
  ABSL_ASSIGN_OR_RETURN(std::string hold, NewHold());
  ABSL_ASSIGN_OR_RETURN(const checkpoint::ModelFiles files,
                        checkpoint::OpenModel(folder_, request.name));
  std::unique_lock lock(mutex_);
  for (Entry& entry : entries_) {
    if (entry.name == request.name && entry.version == files.version) {
      return AddHold(entry, request, std::move(hold));
    }
  }
  lock.unlock();
  ABSL_ASSIGN_OR_RETURN(auto model, StoredModel::Load(files, weights_, request.is_abandoned));
  lock.lock();
  entries_.push_back({request.name, files.version, std::move(model)});
  return AddHold(entries_.back(), request, std::move(hold));
}

absl::StatusOr<ModelStore::Receipt> ModelStore::AddHold(Entry& entry, const Request& request,
                                                        std::string hold) {
  if (std::ssize(entry.holds) >= weights_.limits().holds) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the model already has %d holds; unload some", entry.holds.size()));
  }
  entry.holds.insert(hold);
  entry.permanent |= request.permanent;
  entry.last_use = Clock::now();
  return Receipt{{entry.name, entry.model, std::ssize(entry.holds)}, std::move(hold)};
}

absl::StatusOr<std::shared_ptr<const StoredModel>> ModelStore::Find(std::string_view handle) {
  std::shared_ptr<const StoredModel> found;
  const std::scoped_lock lock(mutex_);
  for (Entry& entry : entries_) {  // Two names may stand for the same content.
    if (entry.model->handle != handle) continue;
    entry.last_use = Clock::now();
    if (found == nullptr) found = entry.model;
  }
  if (found != nullptr) return found;
  // The clients read the handle out of this message.
  return absl::NotFoundError(absl::StrFormat(R"(no model has the handle "%s"; load it first)",
                                             checkpoint::Printable(handle.substr(0, 80))));
}

absl::Status ModelStore::Release(std::string_view hold) {
  std::list<Entry> dropped;  // Outlives the lock, because freeing may wait for a device.
  const std::scoped_lock lock(mutex_);
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->holds.erase(hold) == 0) continue;
    if (entry->holds.empty()) dropped.splice(dropped.end(), entries_, entry);
    return absl::OkStatus();
  }
  return absl::NotFoundError(
      "no such hold; pass the one that the load returned, and pass it only once");
}

bool ModelStore::ReclaimOne() {
  auto is_kept = [&](const Entry& entry) {
    // Its weights may be in use by their own handles.
    auto is_recent = [&](const WeightLease& weight) { return !weights_.IsStale(weight->handle); };
    return entry.permanent || Clock::now() - entry.last_use < weights_.limits().hold_timeout ||
           std::ranges::any_of(entry.model->weights, is_recent);
  };
  std::list<Entry> dropped;  // Outlives the lock, as above.
  const std::scoped_lock lock(mutex_);
  const auto oldest = std::ranges::min_element(
      entries_, {}, [&](const Entry& entry) { return std::pair(is_kept(entry), entry.last_use); });
  if (oldest == entries_.end() || is_kept(*oldest)) return false;
  dropped.splice(dropped.end(), entries_, oldest);
  return true;
}

std::vector<ModelStore::Listing> ModelStore::List() const {
  std::vector<Listing> listings;
  const std::scoped_lock lock(mutex_);
  listings.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    listings.push_back({entry.name, entry.model, std::ssize(entry.holds)});
  }
  return listings;
}

}  // namespace ternd
