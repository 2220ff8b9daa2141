#include "client/cpp/holdings.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"

namespace ternd::client {

void Holdings::Add(const std::string& hold, Recipe recipe) {
  const std::scoped_lock lock(mutex_);
  entries_[hold] = {std::make_shared<Recipe>(std::move(recipe)), hold};
}

absl::Status Holdings::Release(const std::string& hold, const Drop& drop) {
  std::unique_lock lock(mutex_);
  auto entry = entries_.extract(hold);
  lock.unlock();
  absl::Status status = drop(entry ? entry.mapped().hold : hold, absl::InfiniteDuration());
  if (!entry) return status;
  if (status.ok() || absl::IsNotFound(status)) return absl::OkStatus();
  lock.lock();
  entries_.insert(std::move(entry));
  return status;
}

absl::StatusOr<bool> Holdings::Restore(const std::string& handle, absl::Time deadline) {
  std::unique_lock lock(mutex_);
  auto found = std::ranges::find_if(
      entries_, [&](const auto& entry) { return entry.second.recipe->handles.contains(handle); });
  if (found == entries_.end()) return false;
  const std::string key = found->first;
  const std::shared_ptr<const Recipe> recipe = found->second.recipe;
  lock.unlock();

  ABSL_ASSIGN_OR_RETURN(std::string spare, recipe->acquire(deadline - absl::Now()));
  lock.lock();
  found = entries_.find(key);
  if (found != entries_.end()) std::swap(spare, found->second.hold);
  lock.unlock();
  // It is still valid only if another thread has restored or released the same entry meanwhile.
  recipe->drop(spare, deadline - absl::Now()).IgnoreError();
  return true;
}

std::optional<std::string> MissingHandle(const absl::Status& status) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(status.message(), " has the handle \"");
  if (!absl::IsNotFound(status) || parts.second.empty()) return std::nullopt;
  return std::string(parts.second.substr(0, parts.second.find('"')));
}

}  // namespace ternd::client
