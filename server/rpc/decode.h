#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/formats/host_weight.h"
#include "server/engine/call.h"
#include "server/store/weight_store.h"
#include "ternd/v1/ops.pb.h"
#include "ternd/v1/weights.pb.h"

// From requests to the engine's terms.
namespace ternd {

// Each returns a valid call that has leased its weights and whose result fits a response, or else
// InvalidArgument or NotFound, naming the field.
absl::StatusOr<std::unique_ptr<Call>> Decode(const v1::DitSingleBlocksRequest& request,
                                             WeightStore& store);
absl::StatusOr<std::unique_ptr<Call>> Decode(const v1::AttentionRequest& request,
                                             WeightStore& store);
absl::StatusOr<std::unique_ptr<Call>> Decode(const v1::HstuAttentionRequest& request,
                                             WeightStore& store);
absl::StatusOr<std::unique_ptr<Call>> Decode(const v1::LinearRequest& request, WeightStore& store);

absl::StatusOr<WeightType> Decode(const v1::WeightType& type);

}  // namespace ternd
