#pragma once

#include <cstdint>

#include "kernels/core/portable.h"

namespace ternd {

// The format tq2_0_g128: 128 consecutive inputs of one output row, as -d, 0 or +d.
struct TernaryBlock {
  static constexpr int kWeights = 128;

  uint8_t codes[32];   // Two bits each, low bits first.
  uint16_t scale_f16;  // d.

  // Weight j over d. The reserved code 3 means 0.
  TERND_HOST_DEVICE constexpr int Sign(int j) const {
    const int code = (codes[j / 4] >> (2 * (j % 4))) & 3;
    return code == 3 ? 0 : code - 1;
  }

  constexpr bool HasFiniteScale() const { return (scale_f16 & 0x7c00) != 0x7c00; }
};
static_assert(sizeof(TernaryBlock) == 34);

}  // namespace ternd
