#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "kernels/formats/host_weight.h"

namespace ternd {

struct StoredWeight {
  std::string handle;
  std::shared_ptr<const HostWeight> host;
};

// Keeps a weight in memory, and in its budget, even after its last hold has gone.
using WeightLease = std::shared_ptr<const StoredWeight>;

struct Budget {
  int64_t used_bytes = 0;
  int64_t limit_bytes = 0;
};

}  // namespace ternd
