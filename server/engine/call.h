#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"
#include "kernels/core/weight.h"
#include "server/engine/outcome.h"
#include "server/models/transformer.h"
#include "server/store/stored_model.h"
#include "server/store/stored_weight.h"

namespace ternd {

// An op that is not yet placed on a device, and where each of its arguments is to come from. The
// bindings point into the op, so a call never moves.
class Call {
 public:
  struct Input {
    absl::Cord bytes;
    Tensor* tensor;
  };

  Call() = default;
  virtual ~Call() = default;
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // `bytes` has the size of `tensor`. The first to be bound is the main input.
  void Bind(absl::Cord bytes, Tensor& tensor) { inputs_.push_back({std::move(bytes), &tensor}); }

  // Gives `weight` its shape now, and its place when the call runs.
  void Bind(WeightLease lease, Weight& weight) {
    weight = lease->Unplaced();
    leases_.push_back(std::move(lease));
    weights_.push_back(&weight);
  }

  // The same for all that a transformer has.
  void Bind(const StoredModel& model, Transformer& transformer) {
    transformer = Transformer(model.config);
    auto lease = model.weights.begin();
    for (const Transformer::WeightSlot& slot : transformer.Weights()) Bind(*lease++, *slot.weight);
    Bind(model.norms, transformer.norms);
  }

  const Tensor& main_input() const { return *inputs_.front().tensor; }
  const std::vector<Input>& inputs() const { return inputs_; }
  const std::vector<WeightLease>& leases() const { return leases_; }
  const std::vector<Weight*>& weights() const { return weights_; }  // One for each lease.

  // The methods of the op; see AttentionOp.
  virtual absl::Status Validate() const = 0;
  virtual absl::Status CheckSupport(const DeviceInfo& device) const = 0;
  virtual absl::StatusOr<Shape> ResultShape() const = 0;
  virtual Precision ChoosePrecision(const Device& device, Precision wanted) = 0;
  virtual absl::StatusOr<Tensor> Run(Backend& backend) = 0;

  Precision wanted_precision = Precision::kAccurate;
  DType out_dtype = DType::kF32;
  int64_t request_bytes = 0;  // What the call keeps in memory until it ends.
  // Asked before each step, so that nothing is computed for a caller who has left. An
  // op that has a member of either name gets a copy.
  std::function<bool()> is_abandoned = [] { return false; };
  std::function<void(int64_t done, int64_t steps)> on_step = [](int64_t, int64_t) {};
  // What the host does with the result once it has it.
  std::function<absl::Status(Outcome&)> finish = [](Outcome&) { return absl::OkStatus(); };

 private:
  std::vector<Input> inputs_;
  std::vector<WeightLease> leases_;
  std::vector<Weight*> weights_;
};

template <class Op>
class OpCall final : public Call {
 public:
  absl::Status Validate() const override { return op.Validate(); }
  absl::Status CheckSupport(const DeviceInfo& device) const override {
    return op.CheckSupport(device);
  }
  absl::StatusOr<Shape> ResultShape() const override { return op.ResultShape(); }
  Precision ChoosePrecision(const Device& device, Precision wanted) override {
    return op.ChoosePrecision(device, wanted);
  }
  absl::StatusOr<Tensor> Run(Backend& backend) override {
    op.out_dtype = out_dtype;
    if constexpr (requires { op.is_abandoned; }) op.is_abandoned = is_abandoned;
    if constexpr (requires { op.on_step; }) op.on_step = on_step;
    return op.Run(backend);
  }

  Op op;
};

}  // namespace ternd
