#include "server/rpc/wire.h"

#include <grpcpp/impl/proto_utils.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "absl/strings/str_format.h"

namespace ternd {
namespace {

// Ends the stream once more than kMaxStructureBytes have been read other than into cords.
class BoundedReader final : public grpc::ProtoBufferReader {
 public:
  using ProtoBufferReader::ProtoBufferReader;

  bool Next(const void** data, int* size) override {
    exceeded_ = exceeded_ || ByteCount() - cord_bytes_ > kMaxStructureBytes;
    return !exceeded_ && ProtoBufferReader::Next(data, size);
  }

  bool ReadCord(absl::Cord* cord, int count) override {
    cord_bytes_ += count;
    return ProtoBufferReader::ReadCord(cord, count);
  }

  bool exceeded() const { return exceeded_; }

 private:
  int64_t cord_bytes_ = 0;
  bool exceeded_ = false;
};

}  // namespace

absl::Status Parse(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message) {
  grpc::ByteBuffer slices = buffer;  // The reader splits these; their bytes are not copied.
  BoundedReader reader(&slices);
  const bool parsed = reader.status().ok() && message.ParseFromZeroCopyStream(&reader);
  if (reader.exceeded()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the request has more than %d bytes besides tensor data", kMaxStructureBytes));
  }
  if (parsed) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the request is not a valid %s", message.GetTypeName()));
}

absl::Status Serialize(const google::protobuf::MessageLite& message, grpc::ByteBuffer& buffer) {
  bool owns_buffer = false;
  const grpc::Status status = grpc::SerializationTraits<google::protobuf::MessageLite>::Serialize(
      message, &buffer, &owns_buffer);
  return status.ok() ? absl::OkStatus() : absl::InternalError(status.error_message());
}

}  // namespace ternd
