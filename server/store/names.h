#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/formats/host_weight.h"

struct evp_md_ctx_st;

// The two names that clients get: handles, which derive from content, and holds, which are random.
namespace ternd {

// Makes "w-" and the SHA-256, in hexadecimal, of "<format> <rows> <columns>\n" and the bytes.
class HandleHasher {
 public:
  explicit HandleHasher(const WeightType& type);

  void Add(std::string_view bytes);
  absl::StatusOr<std::string> Finish() &&;

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
  bool ok_;
};

// "h-" and 128 unguessable bits in hexadecimal.
absl::StatusOr<std::string> NewHold();

}  // namespace ternd
