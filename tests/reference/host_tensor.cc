#include "tests/reference/host_tensor.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <string>
#include <utility>

namespace ternd::reference {
namespace {

uint16_t Bf16Bits(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

uint16_t Narrow(DType dtype, float value) {
  return dtype == DType::kF16 ? F16Bits(value) : Bf16Bits(value);
}

float Widen(DType dtype, uint16_t bits) {
  return dtype == DType::kF16 ? FromF16Bits(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
}

}  // namespace

uint16_t F16Bits(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }

float FromF16Bits(uint16_t bits) { return static_cast<float>(std::bit_cast<_Float16>(bits)); }

HostTensor HostTensor::FromBytes(const Tensor& tensor, const absl::Cord& bytes) {
  const std::string flat(bytes);
  HostTensor host{tensor.dtype,
                  {tensor.shape.sizes().begin(), tensor.shape.sizes().end()},
                  std::vector<float>(flat.size() / SizeOf(tensor.dtype))};
  for (size_t i = 0; i < host.values.size(); ++i) {
    if (host.dtype == DType::kF32) {
      std::memcpy(&host.values[i], &flat[4 * i], 4);
    } else {
      uint16_t bits = 0;
      std::memcpy(&bits, &flat[2 * i], 2);
      host.values[i] = Widen(host.dtype, bits);
    }
  }
  return host;
}

absl::Cord HostTensor::Bytes() const {
  std::string flat(values.size() * SizeOf(dtype), 0);
  for (size_t i = 0; i < values.size(); ++i) {
    if (dtype == DType::kF32) {
      std::memcpy(&flat[4 * i], &values[i], 4);
    } else {
      const uint16_t bits = Narrow(dtype, values[i]);
      std::memcpy(&flat[2 * i], &bits, 2);
    }
  }
  return absl::Cord(std::move(flat));
}

Tensor HostTensor::Unplaced() const { return {dtype, Shape::Make("a tensor", shape).value()}; }

HostTensor HostTensor::As(DType type) const {
  HostTensor rounded{type, shape, values};
  if (type == DType::kF32) return rounded;
  for (float& value : rounded.values) value = Widen(type, Narrow(type, value));
  return rounded;
}

}  // namespace ternd::reference
