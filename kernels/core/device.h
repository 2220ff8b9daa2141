#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "kernels/core/backend.h"
#include "kernels/core/types.h"
#include "kernels/core/weight.h"
#include "kernels/formats/host_weight.h"

namespace ternd {

struct DeviceInfo {
  std::string id;            // "cpu" or "cuda:0".
  std::string name;          // Such as "NVIDIA H100 80GB HBM3".
  int64_t memory_bytes = 0;  // All that it has.
  int64_t max_head_dim = 0;  // The largest that Attend() takes.
  int64_t max_weight_columns = WeightType::kMaxColumns;

  // Returns Unimplemented, with the reason, for a weight that it cannot multiply by.
  absl::Status CheckSupport(const Weight& weight) const {
    if (weight.columns <= max_weight_columns) return absl::OkStatus();
    return absl::UnimplementedError(absl::StrFormat(
        "a weight has %d inputs, and %s takes at most %d", weight.columns, id, max_weight_columns));
  }
};

struct AttentionSize {
  int64_t queries, keys, head_dim;
  // Softmax in which each query sees all keys of its batch entry, on values of the same head_dim.
  bool plain = true;
};

// A processor and its memory. Thread-safe, and must outlive its backends and weights.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // Bytes that any process could still allocate.
  virtual absl::StatusOr<int64_t> FreeMemory() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Backend>> NewBackend() = 0;

  // The precision in which to load weights that will multiply this many tokens: accurate, even
  // when fast is `wanted`, where that is quicker.
  virtual Precision WeightPrecision(Precision wanted, int64_t tokens) const = 0;

  // The same for attention.
  virtual Precision AttentionPrecision(Precision wanted, const AttentionSize& /*size*/) const {
    return wanted;
  }

  // The size of what Backend::PackFilter() writes, and memory that outlasts a call to keep it in.
  virtual int64_t FilterBytes(const Convolution& convolution) const = 0;
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;

  // The memory that LoadWeight() would keep, beyond `weight` itself.
  virtual int64_t WeightBytes(const HostWeight& weight, Precision precision) const = 0;

  // Returns once every backend of this device can use the result, or with ResourceExhausted. Only
  // a ternary weight can be fast.
  virtual absl::StatusOr<std::unique_ptr<ResidentWeight>> LoadWeight(
      std::shared_ptr<const HostWeight> weight, Precision precision) = 0;
};

}  // namespace ternd
