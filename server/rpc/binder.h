#pragma once

#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/ops/attention.h"
#include "server/engine/call.h"
#include "server/engine/engine.h"
#include "ternd/v1/call.pb.h"

namespace ternd {

// Binds the fields of a request to those of a call's op. Errors name the field.
class Binder {
 public:
  Binder(Call& call, Engine& engine) : call_(call), engine_(engine) {}

  absl::Status Bind(std::string_view field, const v1::Tensor& source, Tensor& tensor);
  absl::Status Bind(std::string_view field, std::string_view handle, Weight& weight);
  static absl::Status Bind(std::string_view field, const v1::Tensor& source, AttentionMask& mask);

  // Comes last. It validates the call, and checks that its result will fit a response.
  absl::Status Finish(const v1::CallOptions& options);

  Call& call() { return call_; }
  ModelStore& models() { return engine_.models(); }

 private:
  Call& call_;
  Engine& engine_;
};

// A call of the op that `fill` makes of the request.
template <class Request, class Op>
absl::StatusOr<std::unique_ptr<Call>> BindCall(const Request& request, Engine& engine,
                                               absl::Status (*fill)(const Request&, Binder&, Op&)) {
  auto call = std::make_unique<OpCall<Op>>();
  Binder binder(*call, engine);
  ABSL_RETURN_IF_ERROR(fill(request, binder, call->op));
  ABSL_RETURN_IF_ERROR(binder.Finish(request.options()));
  return call;
}

// Each returns InvalidArgument.
absl::Status UnknownValue(std::string_view field, int value, std::string_view choices);
absl::Status ExpectAtMost(std::string_view field, int64_t entries, int64_t most);

}  // namespace ternd
