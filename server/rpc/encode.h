#pragma once

#include "server/engine/engine.h"
#include "server/engine/outcome.h"
#include "server/store/weight_store.h"
#include "ternd/v1/service.pb.h"

// From the engine's terms to responses.
namespace ternd {

void Encode(const Outcome& outcome, v1::CallReport& report, v1::Tensor& output);

v1::ListWeightsResponse EncodeWeights(const WeightStore& store);

void Encode(const ModelStore::Listing& listing, v1::Model& message);

v1::GetServerInfoResponse EncodeServerInfo(const Engine& engine);

}  // namespace ternd
