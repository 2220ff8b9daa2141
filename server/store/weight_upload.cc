#include "server/store/weight_upload.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {

absl::Status WeightUpload::Append(const absl::Cord& piece) {
  const int64_t limit = store_.limits().host_bytes;
  if (type_.bytes() > limit) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("a weight [%d, %d] takes %d bytes; the store's whole budget is %d",
                        type_.rows(), type_.columns(), type_.bytes(), limit));
  }
  const auto size = static_cast<int64_t>(piece.size());
  received_bytes_ += size;
  // A surplus is only counted, so that Commit() can name the true size.
  if (received_bytes_ > type_.bytes()) return absl::OkStatus();
  charged_bytes_ += size;
  if (store_.arriving_bytes_.fetch_add(size) + size > limit) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the uploads in progress exceed %d bytes; try again when others have ended", limit));
  }

  bytes_.reserve(type_.bytes());  // Address space only, until it is written.
  for (const std::string_view chunk : piece.Chunks()) {
    hasher_.Add(chunk);
    const auto* first = reinterpret_cast<const uint8_t*>(chunk.data());
    bytes_.insert(bytes_.end(), first, first + chunk.size());
  }
  return absl::OkStatus();
}

absl::StatusOr<WeightStore::Receipt> WeightUpload::Commit() && {
  ABSL_RETURN_IF_ERROR(type_.ExpectBytes(received_bytes_));
  ABSL_ASSIGN_OR_RETURN(HostWeight weight, HostWeight::Make(type_, std::move(bytes_)));
  if (std::optional<HostWeight> ternary = weight.AsTernary()) {
    ABSL_ASSIGN_OR_RETURN(StoredWeight converted, WithHandle(*std::move(ternary)));
    return store_.Add(std::move(converted));
  }
  ABSL_ASSIGN_OR_RETURN(std::string handle, std::move(hasher_).Finish());
  return store_.Add({std::move(handle), std::make_shared<HostWeight>(std::move(weight))});
}

}  // namespace ternd
