#include "server/engine/warm_up.h"

#include <future>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/ops/attention.h"

namespace ternd {

absl::Status WarmUp(Engine& engine) {
  auto call = std::make_unique<OpCall<AttentionOp>>();
  for (Tensor* tensor : {&call->op.q, &call->op.k, &call->op.v}) {
    *tensor = {DType::kBF16, *Shape::Make("input", {1, 1, 2, 128})};
    call->Bind(absl::Cord(std::string(tensor->bytes(), '\0')), *tensor);
  }
  std::promise<absl::Status> promise;
  std::future<absl::Status> status = promise.get_future();
  auto done = [promise = std::move(promise)](const Outcome& outcome) mutable {
    promise.set_value(outcome.status);
  };
  ABSL_RETURN_IF_ERROR(engine.Submit(std::move(call), std::move(done)));
  return status.get();
}

}  // namespace ternd
