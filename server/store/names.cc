#include "server/store/names.h"

#include <openssl/evp.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"

namespace ternd {
namespace {

std::string Hex(absl::Span<const unsigned char> bytes) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace

HandleHasher::HandleHasher(std::string_view prefix)
    : prefix_(prefix),
      context_(EVP_MD_CTX_new(), EVP_MD_CTX_free),
      ok_(context_ != nullptr && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1) {}

HandleHasher::HandleHasher(const WeightType& type) : HandleHasher("w-") {
  Add(absl::StrCat(Name(type.format()), " ", type.rows(), " ", type.columns(), "\n"));
}

void HandleHasher::Add(std::string_view bytes) {
  ok_ = ok_ && EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1;
}

absl::StatusOr<std::string> HandleHasher::Finish() && {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (!ok_ || EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) != 1) {
    return absl::InternalError("OpenSSL could not compute a SHA-256");
  }
  return absl::StrCat(prefix_, Hex(digest));
}

absl::StatusOr<StoredWeight> WithHandle(HostWeight weight) {
  HandleHasher hasher(weight.type());
  hasher.Add({reinterpret_cast<const char*>(weight.bytes().data()), weight.bytes().size()});
  ABSL_ASSIGN_OR_RETURN(std::string handle, std::move(hasher).Finish());
  return StoredWeight{std::move(handle), std::make_shared<HostWeight>(std::move(weight))};
}

absl::StatusOr<std::string> NewHold() {
  std::array<unsigned char, 16> bits{};
  if (RAND_bytes(bits.data(), bits.size()) != 1) {
    return absl::InternalError("OpenSSL could not make random bytes");
  }
  return absl::StrCat("h-", Hex(bits));
}

}  // namespace ternd
