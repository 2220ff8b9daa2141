#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/formats/host_weight.h"
#include "server/store/stored_weight.h"

struct evp_md_ctx_st;

// The two names that clients get: handles, which derive from content, and holds, which are random.
namespace ternd {

// Makes a prefix and the SHA-256, in hexadecimal, of what is added.
class HandleHasher {
 public:
  explicit HandleHasher(std::string_view prefix);
  // For a weight's bytes: the prefix is "w-", and "<format> <rows> <columns>\n" comes first.
  explicit HandleHasher(const WeightType& type);

  void Add(std::string_view bytes);
  absl::StatusOr<std::string> Finish() &&;

 private:
  std::string prefix_;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
  bool ok_;
};

absl::StatusOr<StoredWeight> WithHandle(HostWeight weight);

// "h-" and 128 unguessable bits in hexadecimal.
absl::StatusOr<std::string> NewHold();

}  // namespace ternd
