#include "server/store/resident_cache.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {
namespace {

constexpr Precision kPrecisions[] = {Precision::kAccurate, Precision::kFast};

}  // namespace

ResidentCache::Pins::~Pins() {
  if (copies_.empty()) return;
  const std::scoped_lock lock(cache_.mutex_);
  for (Copy* copy : copies_) {
    if (copy != nullptr) --copy->pins;
  }
  cache_.room_changed_.notify_one();
}

absl::Status ResidentCache::CheckFit(absl::Span<const WeightLease> weights,
                                     Precision precision) const {
  absl::flat_hash_set<const StoredWeight*> seen;
  int64_t bytes = 0;
  for (const WeightLease& weight : weights) {
    if (seen.insert(weight.get()).second) bytes += weight->BytesOn(device_, precision);
  }
  const int64_t limit = stats().budget.limit_bytes;
  if (bytes <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("the call's weights take %d bytes on %s, whose budget for weights is %d",
                      bytes, device_.info().id, limit));
}

absl::StatusOr<ResidentCache::Pins> ResidentCache::Pin(absl::Span<const WeightLease> weights,
                                                       Precision precision) {
  auto key = [&](const WeightLease& weight) {
    return Key{weight.get(), weight->PrecisionFor(precision)};
  };
  Pins pins(*this, weights.size());
  auto pin_resident = [&] {
    for (size_t i = 0; i < weights.size(); ++i) {
      if (pins.copies_[i] == nullptr) pins.copies_[i] = TryPin(key(weights[i]));
    }
  };

  std::unique_lock lock(mutex_);
  auto is_resident = [&](const WeightLease& weight) { return copies_.contains(key(weight)); };
  if (weights.empty() || (!short_of_room_ && std::ranges::all_of(weights, is_resident))) {
    pin_resident();
    return pins;
  }
  lock.unlock();

  ABSL_RETURN_IF_ERROR(CheckFit(weights, precision));
  const std::scoped_lock loading(load_mutex_);
  for (size_t i = 0; i < weights.size(); ++i) {
    lock.lock();
    pin_resident();  // First, so that one of these weights does not evict another.
    lock.unlock();
    if (pins.copies_[i] == nullptr) {
      ABSL_ASSIGN_OR_RETURN(pins.copies_[i], Load(*weights[i], key(weights[i]).second));
    }
  }
  return pins;
}

ResidentCache::Copy* ResidentCache::TryPin(const Key& key) {
  const auto found = copies_.find(key);
  if (found == copies_.end()) return nullptr;
  Copy& copy = found->second;
  ++copy.pins;
  copy.last_use = ++clock_;
  ++stats_.hits;
  return &copy;
}

absl::StatusOr<ResidentCache::Copy*> ResidentCache::Load(const StoredWeight& weight,
                                                         Precision precision) {
  const int64_t bytes = weight.BytesOn(device_, precision);
  MakeRoom(bytes);
  auto resident = weight.LoadOn(device_, precision);
  // Workspaces and other processes can leave the device less than the budget.
  while (absl::IsResourceExhausted(resident.status()) && EvictOne()) {
    resident = weight.LoadOn(device_, precision);
  }
  ABSL_RETURN_IF_ERROR(resident.status());

  const std::scoped_lock lock(mutex_);
  Copy& copy = copies_[{&weight, precision}];
  copy = {.resident = *std::move(resident), .bytes = bytes, .pins = 1, .last_use = ++clock_};
  stats_.budget.used_bytes += bytes;
  ++stats_.misses;
  return &copy;
}

void ResidentCache::MakeRoom(int64_t bytes) {
  auto fits = [&] { return stats_.budget.used_bytes + bytes <= stats_.budget.limit_bytes; };
  std::unique_lock lock(mutex_);
  while (!fits()) {
    short_of_room_ = true;
    room_changed_.wait(lock, [&] { return fits() || OldestIdle() != copies_.end(); });
    if (fits()) break;
    lock.unlock();
    EvictOne();
    lock.lock();
  }
  short_of_room_ = false;
}

ResidentCache::Copies::iterator ResidentCache::OldestIdle() {
  const auto oldest = std::ranges::min_element(copies_, {}, [](const auto& entry) {
    return std::pair(entry.second.pins > 0, entry.second.last_use);
  });
  return oldest != copies_.end() && oldest->second.pins == 0 ? oldest : copies_.end();
}

bool ResidentCache::EvictOne() {
  Copies::node_type evicted;  // Outlives the lock, because freeing may wait for the device.
  const std::scoped_lock lock(mutex_);
  const auto oldest = OldestIdle();
  if (oldest == copies_.end()) return false;
  evicted = Remove(oldest);
  ++stats_.evictions;
  return true;
}

void ResidentCache::Forget(const StoredWeight& weight) {
  for (const Precision precision : kPrecisions) {
    Copies::node_type forgotten;  // Outlives the lock, as above.
    const std::scoped_lock lock(mutex_);
    const auto found = copies_.find({&weight, precision});
    if (found != copies_.end()) forgotten = Remove(found);
  }
}

ResidentCache::Copies::node_type ResidentCache::Remove(Copies::iterator copy) {
  stats_.budget.used_bytes -= copy->second.bytes;
  room_changed_.notify_one();
  return copies_.extract(copy);
}

std::map<Precision, int64_t> ResidentCache::CopiesOf(const StoredWeight& weight) const {
  std::map<Precision, int64_t> sizes;
  const std::scoped_lock lock(mutex_);
  for (const Precision precision : kPrecisions) {
    const auto found = copies_.find({&weight, precision});
    if (found != copies_.end()) sizes[precision] = found->second.bytes;
  }
  return sizes;
}

ResidentCache::Stats ResidentCache::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

}  // namespace ternd
