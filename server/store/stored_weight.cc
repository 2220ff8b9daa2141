#include "server/store/stored_weight.h"

#include "server/models/vae_weights.h"

namespace ternd {

int64_t StoredWeight::host_bytes() const {
  return decoder ? decoder->host_bytes() : host->type().bytes();
}

Weight StoredWeight::Unplaced() const {
  if (decoder) return {.ternary = false};
  return {host->type().rows(), host->type().columns(), host->type().is_ternary()};
}

Precision StoredWeight::PrecisionFor(Precision wanted) const {
  return Unplaced().ternary ? wanted : Precision::kAccurate;
}

int64_t StoredWeight::BytesOn(const Device& device, Precision wanted) const {
  return decoder ? decoder->ResidentBytes(device) : device.WeightBytes(*host, PrecisionFor(wanted));
}

absl::StatusOr<std::unique_ptr<ResidentWeight>> StoredWeight::LoadOn(Device& device,
                                                                     Precision wanted) const {
  return decoder ? decoder->Load(device) : device.LoadWeight(host, PrecisionFor(wanted));
}

}  // namespace ternd
