#pragma once

#include <utility>

#include "kernels/core/allocator.h"
#include "kernels/core/weight.h"
#include "kernels/cuda/weights.h"

namespace ternd::cuda {

class CudaWeight : public ResidentWeight {
 public:
  // `view` points into `memory`.
  CudaWeight(Buffer memory, const WeightView& view)
      : ResidentWeight(view.rows, view.columns, view.precision()),
        memory_(std::move(memory)),
        view_(view) {}

  const WeightView& view() const { return view_; }

 private:
  Buffer memory_;
  WeightView view_;
};

}  // namespace ternd::cuda
