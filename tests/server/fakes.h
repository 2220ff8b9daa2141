#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>

#include "kernels/core/device.h"
#include "server/store/weight_store.h"

namespace ternd {

// Moves bytes but computes nothing. An accurate copy of a weight takes a byte for each of the
// weight's rows, a fast one takes four, and a single token is always accurate.
class FakeDevice final : public Device {
 public:
  explicit FakeDevice(std::string id, int64_t max_head_dim = 512)
      : info_{.id = std::move(id), .max_head_dim = max_head_dim} {}

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<int64_t> FreeMemory() const override { return memory_bytes - loaded_bytes; }
  absl::StatusOr<std::unique_ptr<Backend>> NewBackend() override;
  Precision WeightPrecision(Precision wanted, int64_t tokens) const override {
    return tokens > 1 ? wanted : Precision::kAccurate;
  }
  int64_t FilterBytes(const Convolution& /*convolution*/) const override { return 0; }
  absl::StatusOr<Buffer> Allocate(int64_t /*bytes*/) override {
    return absl::UnimplementedError("a fake device keeps no filters");
  }
  int64_t WeightBytes(const HostWeight& weight, Precision precision) const override {
    return weight.type().rows() * (precision == Precision::kFast ? 4 : 1);
  }
  absl::StatusOr<std::unique_ptr<ResidentWeight>> LoadWeight(
      std::shared_ptr<const HostWeight> weight, Precision precision) override;

  int64_t memory_bytes = std::numeric_limits<int64_t>::max();
  std::atomic<int64_t> loaded_bytes = 0;
  std::function<absl::Status()> on_wait = absl::OkStatus;  // What its backends' Wait() does.

 private:
  DeviceInfo info_;
};

inline constexpr int64_t kRowBytes = sizeof(TernaryBlock);

// [rows, 128].
WeightType RowsOf128(int64_t rows);

// Uploads such a weight, every byte of which is `fill`.
absl::StatusOr<WeightStore::Receipt> Upload(WeightStore& store, int64_t rows, char fill);

}  // namespace ternd
