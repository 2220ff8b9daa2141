#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <deque>
#include <mutex>
#include <optional>

namespace ternd {

// Sends a stream of responses, and then deletes itself. It queues them, so that a slow reader never
// holds up the worker that makes them. Thread-safe.
class StreamReactor final : public grpc::ServerWriteReactor<grpc::ByteBuffer> {
 public:
  void Send(const grpc::ByteBuffer& message);

  // Comes last, and exactly once.
  void End(grpc::Status status);

  void OnWriteDone(bool ok) override;
  void OnDone() override { delete this; }

 private:
  // Starts what is next, unless a write is under way. The reactor may be gone when it returns.
  void Continue(std::unique_lock<std::mutex> lock);

  std::mutex mutex_;                    // Guards all that follows.
  std::deque<grpc::ByteBuffer> queue_;  // The first is being written if `writing_`.
  bool writing_ = false;
  bool broken_ = false;
  std::optional<grpc::Status> status_;
};

}  // namespace ternd
