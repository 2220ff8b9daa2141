#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "server/metrics/metrics.h"
#include "server/store/weight_store.h"
#include "server/store/weight_upload.h"

namespace ternd {

// Serves one UploadWeight stream, and then deletes itself.
class UploadReactor final : public grpc::ServerReadReactor<grpc::ByteBuffer> {
 public:
  UploadReactor(grpc::CallbackServerContext& context, grpc::ByteBuffer& response,
                WeightStore& store, Metrics& metrics);

  void OnReadDone(bool has_message) override;
  void OnDone() override;

 private:
  absl::Status Receive();
  absl::Status Commit();

  grpc::CallbackServerContext& context_;
  grpc::ByteBuffer& response_;
  WeightStore& store_;
  Metrics& metrics_;

  grpc::ByteBuffer message_;
  std::optional<WeightUpload> upload_;  // From the first message to the last.
  std::string hold_;                    // Once committed.
};

}  // namespace ternd
