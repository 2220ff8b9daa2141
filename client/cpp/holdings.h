#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace ternd::client {

// The weights and models that a client holds, and how to get each back from a server that has lost
// it. Thread-safe.
class Holdings {
 public:
  // Drops a hold on the server.
  using Drop = std::function<absl::Status(const std::string& hold, absl::Duration timeout)>;

  struct Recipe {
    std::set<std::string> handles;  // All that it brings: a model has its weights' too.
    std::function<absl::StatusOr<std::string>(absl::Duration timeout)> acquire;  // A new hold.
    Drop drop;
  };

  // The caller goes on knowing it by this hold, whichever the server has later.
  void Add(const std::string& hold, Recipe recipe);

  // Drops the present hold of what was added as `hold`, or else `hold` itself. What the server has
  // lost counts as dropped.
  absl::Status Release(const std::string& hold, const Drop& drop);

  // Uploads or loads again what brings `handle`. False if the client holds no such thing.
  absl::StatusOr<bool> Restore(const std::string& handle, absl::Time deadline);

 private:
  struct Entry {
    std::shared_ptr<const Recipe> recipe;
    std::string hold;  // The present one.
  };

  std::mutex mutex_;  // Never held across a call.
  std::map<std::string, Entry> entries_;
};

// The weight or model that an error says the server lacks.
std::optional<std::string> MissingHandle(const absl::Status& status);

}  // namespace ternd::client
