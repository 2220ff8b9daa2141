#pragma once

#include <vector>

#include "client/cpp/client.h"
#include "ternd/v1/service.pb.h"

// Between the client's types and the API's messages. Enumerators have the same numbers in both.
namespace ternd::client {

v1::Tensor ToMessage(const Tensor& tensor);
v1::SingleBlock ToMessage(const SingleBlock& block);
v1::DoubleBlock ToMessage(const DoubleBlock& block);
v1::CallOptions ToMessage(const CallOptions& options);

Result FromMessage(const v1::CallReport& report, const v1::Tensor& output);
std::vector<StoredWeight> FromMessage(const v1::ListWeightsResponse& response);
Model FromMessage(const v1::Model& message);
ServerInfo FromMessage(const v1::GetServerInfoResponse& response);

}  // namespace ternd::client
