#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"

namespace ternd {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a Status or StatusOr that has `code` and whose message contains `words`.
MATCHER_P2(HasStatus, code, words, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << "whose status is " << status;
  return status.code() == code && absl::StrContains(status.message(), words);
}

inline auto IsOk() { return HasStatus(absl::StatusCode::kOk, std::string()); }

inline auto FailsWith(absl::StatusCode code, std::string_view words = "") {
  return HasStatus(code, std::string(words));
}

}  // namespace ternd
