#pragma once

#include <memory>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/core/device.h"
#include "tests/reference/reference.h"

namespace ternd::test {

struct LinearInputs {
  reference::HostTensor x;
  std::shared_ptr<const HostWeight> weight;
};

// Runs ops from host inputs to host results, on a backend of its own. Weights are loaded in the
// runner's precision at any token count. Each call starts on a workspace full of NaN, so that
// reading what was never written spoils the result.
class Runner {
 public:
  Runner(Device& device, Precision precision);

  // Each returns Unimplemented for what the device does not support.
  absl::StatusOr<reference::HostTensor> Run(const LinearInputs& inputs,
                                            DType out_dtype = DType::kF32);
  absl::StatusOr<reference::HostTensor> Run(const reference::AttentionInputs& inputs,
                                            DType out_dtype = DType::kF32);
  absl::StatusOr<reference::HostTensor> Run(const reference::HstuInputs& inputs,
                                            DType out_dtype = DType::kF32);
  absl::StatusOr<reference::HostTensor> Run(const reference::StackInputs& inputs,
                                            DType out_dtype = DType::kF32);

  Backend& backend() { return *backend_; }

  // For an op that has no Run() here: Begin(), Place() each argument, and Finish().
  absl::Status Begin();
  absl::Status Place(const reference::HostTensor& host, Tensor& tensor);
  absl::Status Place(const std::shared_ptr<const HostWeight>& host, Weight& weight);
  template <class Op>
  absl::StatusOr<reference::HostTensor> Finish(const Op& op) {
    ABSL_RETURN_IF_ERROR(op.Validate());
    ABSL_RETURN_IF_ERROR(op.CheckSupport(device_.info()));
    return Fetch(op.Run(*backend_));
  }

 private:
  template <class Inputs, class Op>
  absl::StatusOr<reference::HostTensor> FinishAttention(const Inputs& inputs, Op& op);
  absl::StatusOr<reference::HostTensor> Fetch(const absl::StatusOr<Tensor>& out);

  Device& device_;
  Precision precision_;
  std::unique_ptr<Backend> backend_;
  std::vector<std::unique_ptr<ResidentWeight>> weights_;  // Of the latest call.
};

}  // namespace ternd::test
