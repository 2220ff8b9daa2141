#include "server/store/weight_store.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "server/store/names.h"

namespace ternd {

ResidentCache& WeightStore::AddDevice(Device& device, int64_t limit_bytes) {
  return caches_.emplace_back(device, limit_bytes);
}

template <class Attempt>
auto WeightStore::WithRoom(const Attempt& attempt) {
  auto result = attempt();
  if (!absl::IsResourceExhausted(result.status()) || !reclaim_) return result;
  const std::scoped_lock lock(reclaim_mutex_);
  do {
    result = attempt();
  } while (absl::IsResourceExhausted(result.status()) && reclaim_());
  return result;
}

absl::StatusOr<WeightStore::Receipt> WeightStore::Add(StoredWeight weight, WeightLease* lease) {
  return WithRoom([&] { return TryAdd(weight, lease); });
}

absl::StatusOr<WeightLease> WeightStore::AddUnlisted(StoredWeight weight) {
  return WithRoom([&]() -> absl::StatusOr<WeightLease> {
    std::vector<WeightLease> reclaimed;  // Outlives the lock, as in TryAdd().
    const std::scoped_lock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(reclaimed, MakeRoom(weight.host_bytes(), ""));
    return Admit(std::move(weight));
  });
}

absl::StatusOr<WeightStore::Receipt> WeightStore::TryAdd(StoredWeight& weight, WeightLease* lease) {
  ABSL_ASSIGN_OR_RETURN(std::string hold, NewHold());
  Receipt receipt{weight.handle, std::move(hold)};

  std::vector<WeightLease> reclaimed;  // Outlives the lock, because freeing may wait for a device.
  const std::scoped_lock lock(mutex_);
  auto entry = entries_.find(receipt.handle);
  const bool is_new = entry == entries_.end();
  ABSL_ASSIGN_OR_RETURN(reclaimed, MakeRoom(is_new ? weight.host_bytes() : 0, receipt.handle));
  if (is_new) entry = entries_.emplace(receipt.handle, Entry{Admit(std::move(weight))}).first;
  handle_of_.emplace(receipt.hold, receipt.handle);
  ++entry->second.holds;
  entry->second.last_use = Clock::now();
  if (lease != nullptr) *lease = entry->second.weight;
  return receipt;
}

absl::StatusOr<std::vector<WeightLease>> WeightStore::MakeRoom(int64_t bytes,
                                                               std::string_view spared) {
  int64_t excess_bytes = bytes == 0 ? 0 : used_bytes_ + bytes - limits_.host_bytes;
  int64_t excess_holds = std::ssize(handle_of_) + 1 - limits_.holds;
  auto has_room = [&] { return excess_bytes <= 0 && excess_holds <= 0; };
  std::vector<WeightLease> reclaimed;
  if (has_room()) return reclaimed;

  const Clock::time_point now = Clock::now();
  std::vector<const Entry*> stale;
  for (const auto& [handle, entry] : entries_) {
    const bool is_leased = entry.weight.use_count() > 1;
    if (handle != spared && !is_leased && now - entry.last_use >= limits_.hold_timeout) {
      stale.push_back(&entry);
    }
  }
  std::ranges::sort(stale, {}, &Entry::last_use);
  for (const Entry* entry : stale) {
    if (has_room()) break;
    reclaimed.push_back(entry->weight);
    excess_bytes -= entry->weight->host_bytes();
    excess_holds -= entry->holds;
  }
  if (!has_room()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "no room for a weight of %d bytes: the store has %d of %d bytes and %d of %d holds in use; "
        "release some weights",
        bytes, used_bytes_.load(), limits_.host_bytes, handle_of_.size(), limits_.holds));
  }

  for (const WeightLease& weight : reclaimed) entries_.erase(weight->handle);
  reclaimed_holds_ += static_cast<int64_t>(absl::erase_if(
      handle_of_, [&](const auto& hold) { return !entries_.contains(hold.second); }));
  return reclaimed;
}

WeightLease WeightStore::Admit(StoredWeight weight) {
  auto destroy = [this](const StoredWeight* stored) {
    used_bytes_ -= stored->host_bytes();
    for (ResidentCache& cache : caches_) cache.Forget(*stored);
    delete stored;
  };
  const auto* stored = new StoredWeight(std::move(weight));
  used_bytes_ += stored->host_bytes();
  return {stored, destroy};
}

absl::StatusOr<WeightLease> WeightStore::Lease(std::string_view handle) {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(handle);
  if (entry == entries_.end()) {
    // The clients read the handle out of this message.
    return absl::NotFoundError(absl::StrFormat(R"(no weight has the handle "%s"; upload it first)",
                                               absl::CHexEscape(handle.substr(0, 80))));
  }
  entry->second.last_use = Clock::now();
  return entry->second.weight;
}

absl::Status WeightStore::Release(std::string_view hold) {
  WeightLease dropped;  // Outlives the lock, as in TryAdd().
  const std::scoped_lock lock(mutex_);
  const auto released = handle_of_.extract(hold);
  if (released.empty()) {
    // A hold is a secret, so the message does not repeat it.
    return absl::NotFoundError(
        "no such hold; pass the one that the upload returned, and pass it only once");
  }
  const auto entry = entries_.find(released.mapped());
  if (--entry->second.holds == 0) dropped = std::move(entries_.extract(entry).mapped().weight);
  return absl::OkStatus();
}

bool WeightStore::IsStale(std::string_view handle) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(handle);
  return entry == entries_.end() || Clock::now() - entry->second.last_use >= limits_.hold_timeout;
}

std::vector<WeightStore::Listing> WeightStore::List() const {
  std::vector<Listing> listings;
  const std::scoped_lock lock(mutex_);
  for (const auto& [handle, entry] : entries_) {
    Listing listing{handle, entry.weight->host->type(), entry.holds};
    for (const ResidentCache& cache : caches_) {
      for (const auto& [precision, bytes] : cache.CopiesOf(*entry.weight)) {
        listing.copies.push_back({cache.device().info().id, precision, bytes});
      }
    }
    listings.push_back(std::move(listing));
  }
  return listings;
}

WeightStore::Stats WeightStore::stats() const {
  const std::scoped_lock lock(mutex_);
  return {.budget = {used_bytes_, limits_.host_bytes},
          .weights = std::ssize(entries_),
          .holds = std::ssize(handle_of_),
          .reclaimed_holds = reclaimed_holds_};
}

}  // namespace ternd
