#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <limits>

#include "absl/status/status.h"

// Between gRPC's buffers and messages. The service does this itself because gRPC's own parsing
// neither bounds the memory that a message expands to nor survives running out of it.
namespace ternd {

// Protobuf's limit on a message, less room for the rest of the response.
inline constexpr int64_t kMaxResultBytes = std::numeric_limits<int32_t>::max() - (64 << 10);

// The most that a request may have besides tensor data: two bytes can make a whole sub-message.
inline constexpr int64_t kMaxStructureBytes = 4 << 20;

// Fills `message`, whose cords share the buffer's memory, or returns InvalidArgument.
absl::Status Parse(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message);

// Fills an empty `buffer`, which shares the memory of the message's cords.
absl::Status Serialize(const google::protobuf::MessageLite& message, grpc::ByteBuffer& buffer);

}  // namespace ternd
