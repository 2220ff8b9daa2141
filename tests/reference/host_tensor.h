#pragma once

#include <cstdint>
#include <vector>

#include "absl/strings/cord.h"
#include "kernels/core/tensor.h"
#include "kernels/core/types.h"

namespace ternd::reference {

// A tensor that owns its values, each of which `dtype` holds exactly.
struct HostTensor {
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  std::vector<float> values;

  // Reads what Backend::Download() returned for `tensor`.
  static HostTensor FromBytes(const Tensor& tensor, const absl::Cord& bytes);

  // The two arguments of Backend::Upload().
  absl::Cord Bytes() const;
  Tensor Unplaced() const;

  // Rounds to nearest even.
  HostTensor As(DType type) const;
};

uint16_t F16Bits(float value);
float FromF16Bits(uint16_t bits);

}  // namespace ternd::reference
