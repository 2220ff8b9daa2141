#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/formats/host_weight.h"
#include "server/store/names.h"
#include "server/store/weight_store.h"

namespace ternd {

// A weight on its way into the store, which sees nothing of it before Commit(). Uploads in progress
// share an allowance as large as the store's budget, so a full store still takes a weight that it
// already has. They are charged for the bytes that arrive, not for those that they announce.
class WeightUpload {
 public:
  WeightUpload(WeightStore& store, const WeightType& type)
      : store_(store), type_(type), hasher_(type) {}
  ~WeightUpload() { store_.arriving_bytes_ -= charged_bytes_; }
  WeightUpload(const WeightUpload&) = delete;
  WeightUpload& operator=(const WeightUpload&) = delete;

  // Returns ResourceExhausted, which ends the upload, if there is no room for the piece.
  absl::Status Append(const absl::Cord& piece);

  // Returns InvalidArgument for a wrong number of bytes or a bad scale, or ResourceExhausted.
  // What HostWeight::AsTernary() can convert is stored, and named, in that form.
  absl::StatusOr<WeightStore::Receipt> Commit() &&;

 private:
  WeightStore& store_;
  const WeightType type_;
  HandleHasher hasher_;
  std::vector<uint8_t> bytes_;
  int64_t received_bytes_ = 0, charged_bytes_ = 0;
};

}  // namespace ternd
