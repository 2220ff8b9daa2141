#include "server/rpc/stream_reactor.h"

#include <utility>

namespace ternd {

void StreamReactor::Send(const grpc::ByteBuffer& message) {
  std::unique_lock lock(mutex_);
  queue_.push_back(message);
  Continue(std::move(lock));
}

void StreamReactor::End(grpc::Status status) {
  std::unique_lock lock(mutex_);
  status_ = std::move(status);
  Continue(std::move(lock));
}

void StreamReactor::OnWriteDone(bool ok) {
  std::unique_lock lock(mutex_);
  queue_.pop_front();
  writing_ = false;
  broken_ = !ok;
  Continue(std::move(lock));
}

void StreamReactor::Continue(std::unique_lock<std::mutex> lock) {
  if (writing_) return;
  if (broken_) queue_.clear();
  if (!queue_.empty()) {
    writing_ = true;
    const grpc::ByteBuffer* const message = &queue_.front();
    lock.unlock();
    StartWrite(message);
  } else if (status_) {
    lock.unlock();
    Finish(*status_);
  }
}

}  // namespace ternd
