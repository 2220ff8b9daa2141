#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/core/device.h"
#include "kernels/formats/host_weight.h"

namespace ternd {

struct VaeWeights;

// What becomes resident on a device as a whole: a matrix, or else all the layers of a decoder.
struct StoredWeight {
  int64_t host_bytes() const;

  // As an op's argument that is not yet placed.
  Weight Unplaced() const;

  // All but ternary matrices have one copy for both precisions.
  Precision PrecisionFor(Precision wanted) const;

  // As Device::WeightBytes() and Device::LoadWeight().
  int64_t BytesOn(const Device& device, Precision wanted) const;
  absl::StatusOr<std::unique_ptr<ResidentWeight>> LoadOn(Device& device, Precision wanted) const;

  std::string handle;
  std::shared_ptr<const HostWeight> host;
  std::shared_ptr<const VaeWeights> decoder;
};

// Keeps a weight in memory, and in its budget, even after its last hold has gone.
using WeightLease = std::shared_ptr<const StoredWeight>;

struct Budget {
  int64_t used_bytes = 0;
  int64_t limit_bytes = 0;
};

}  // namespace ternd
