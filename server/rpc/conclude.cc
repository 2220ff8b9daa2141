#include "server/rpc/conclude.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/log/log.h"
#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace ternd {
namespace {

constexpr size_t kMaxRequestIdLength = 64;

// The caller's or its proxy's, if that is safe to print, and otherwise a new one.
std::string RequestId(const Headers& headers) {
  const std::string_view given = Header(headers, "x-request-id");
  auto is_plain = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.'; };
  if (!given.empty() && given.size() <= kMaxRequestIdLength &&
      std::ranges::all_of(given, is_plain)) {
    return std::string(given);
  }
  return absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(absl::BitGen()), absl::kZeroPad16));
}

}  // namespace

std::string_view Header(const Headers& headers, const char* name) {
  const auto found = headers.find(name);
  if (found == headers.end()) return {};
  return {found->second.data(), found->second.size()};
}

grpc::Status Conclude(std::string_view method, const Headers& headers, const Outcome& outcome,
                      Metrics& metrics) {
  metrics.Record(method, outcome);
  const absl::Status& status = outcome.status;
  if (status.ok()) return grpc::Status::OK;
  const std::string id = RequestId(headers);
  LOG(INFO) << "request " << id << ": " << method << " failed with " << status.code() << ": "
            << absl::CHexEscape(status.message());
  return {static_cast<grpc::StatusCode>(status.code()),
          absl::StrCat(status.message(), " (request ", id, ")")};
}

}  // namespace ternd
