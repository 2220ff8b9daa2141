#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"

namespace ternd {

inline constexpr std::string_view kBusyPayload = "ternd/busy";

// ResourceExhausted of the kind that passes: the call never started, and may be sent again.
inline absl::Status BusyError(std::string_view message) {
  absl::Status status = absl::ResourceExhaustedError(message);
  status.SetPayload(kBusyPayload, absl::Cord());
  return status;
}

inline bool IsBusy(const absl::Status& status) {
  return status.GetPayload(kBusyPayload).has_value();
}

}  // namespace ternd
