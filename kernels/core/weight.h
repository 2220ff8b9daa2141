#pragma once

#include <cstdint>

#include "kernels/core/types.h"

namespace ternd {

// A linear layer's matrix, in the memory and layout of the device that made it. Immutable.
class ResidentWeight {
 public:
  ResidentWeight(int64_t rows, int64_t columns, Precision precision)
      : rows_(rows), columns_(columns), precision_(precision) {}
  virtual ~ResidentWeight() = default;
  ResidentWeight(const ResidentWeight&) = delete;
  ResidentWeight& operator=(const ResidentWeight&) = delete;

  int64_t rows() const { return rows_; }        // Outputs.
  int64_t columns() const { return columns_; }  // Inputs.
  // Of the operands that it multiplies.
  Precision precision() const { return precision_; }

 private:
  int64_t rows_, columns_;
  Precision precision_;
};

// A weight as an argument of an op. As with Tensor, its shape is known before it is placed.
struct Weight {
  int64_t rows = 0, columns = 0;
  bool ternary = true;  // See WeightType::is_ternary().
  const ResidentWeight* resident = nullptr;
};

}  // namespace ternd
