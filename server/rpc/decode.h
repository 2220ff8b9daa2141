#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/formats/host_weight.h"
#include "server/engine/call.h"
#include "server/engine/engine.h"
#include "ternd/v1/models.pb.h"
#include "ternd/v1/ops.pb.h"
#include "ternd/v1/weights.pb.h"

// From requests to the engine's terms.
namespace ternd {

// A valid call that has leased its weights and whose result fits a response, or else an error that
// names the field.
using Decoded = absl::StatusOr<std::unique_ptr<Call>>;

Decoded Decode(const v1::DitSingleBlocksRequest& request, Engine& engine);
Decoded Decode(const v1::DitDoubleBlocksRequest& request, Engine& engine);
Decoded Decode(const v1::AttentionRequest& request, Engine& engine);
Decoded Decode(const v1::HstuAttentionRequest& request, Engine& engine);
Decoded Decode(const v1::LinearRequest& request, Engine& engine);
Decoded Decode(const v1::ConvRequest& request, Engine& engine);

Decoded Decode(const v1::DitForwardRequest& request, Engine& engine);
Decoded Decode(const v1::DenoiseRequest& request, Engine& engine);
Decoded Decode(const v1::DecodeRequest& request, Engine& engine);

absl::StatusOr<WeightType> Decode(const v1::WeightType& type);

}  // namespace ternd
