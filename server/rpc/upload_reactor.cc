#include "server/rpc/upload_reactor.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "server/guarded.h"
#include "server/rpc/conclude.h"
#include "server/rpc/decode.h"
#include "server/rpc/wire.h"
#include "ternd/v1/weights.pb.h"

namespace ternd {
namespace {

absl::Status MisplacedType() {
  return absl::InvalidArgumentError("type must be set in an upload's first message, and no other");
}

}  // namespace

UploadReactor::UploadReactor(grpc::CallbackServerContext& context, grpc::ByteBuffer& response,
                             WeightStore& store, Metrics& metrics)
    : context_(context), response_(response), store_(store), metrics_(metrics) {
  StartRead(&message_);
}

void UploadReactor::OnReadDone(bool has_message) {
  const absl::Status status = Guarded([&] { return has_message ? Receive() : Commit(); });
  if (has_message && status.ok()) {
    StartRead(&message_);
    return;
  }
  upload_.reset();
  Finish(Conclude("UploadWeight", context_.client_metadata(), {status}, metrics_));
}

absl::Status UploadReactor::Receive() {
  v1::UploadWeightRequest request;
  ABSL_RETURN_IF_ERROR(Parse(message_, request));
  if (request.has_type() == upload_.has_value()) return MisplacedType();
  if (!upload_) {
    ABSL_ASSIGN_OR_RETURN(const WeightType type, Decode(request.type()));
    upload_.emplace(store_, type);
  }
  return upload_->Append(request.data());
}

absl::Status UploadReactor::Commit() {
  if (context_.IsCancelled()) return absl::CancelledError("the caller abandoned the upload");
  if (!upload_) return MisplacedType();
  ABSL_ASSIGN_OR_RETURN(const WeightStore::Receipt receipt, std::move(*upload_).Commit());
  hold_ = receipt.hold;
  v1::UploadWeightResponse response;
  response.set_handle(receipt.handle);
  response.set_hold(receipt.hold);
  return Serialize(response, response_);
}

void UploadReactor::OnDone() {
  // A caller who never got the hold could never release it.
  if (context_.IsCancelled() && !hold_.empty()) store_.Release(hold_).IgnoreError();
  delete this;
}

}  // namespace ternd
