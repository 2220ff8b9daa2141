#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/match.h"

namespace ternd::test {

// Whether `status` is InvalidArgument, with `words` in its message.
inline testing::AssertionResult Rejects(const absl::Status& status, std::string_view words) {
  if (absl::IsInvalidArgument(status) && absl::StrContains(status.message(), words)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the status is " << status;
}

}  // namespace ternd::test
