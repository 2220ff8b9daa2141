#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace ternd::checkpoint {

// Text from a file or a client, cut short and escaped for a message.
std::string Printable(std::string_view text);

// A regular file, open for reading. It is read rather than mapped, so that one which shrinks
// meanwhile gives an error and not a signal. Thread-safe.
class File {
 public:
  // Of what is parsed in memory: a header, an index or a config. Klein 4B's header has 40 kB.
  static constexpr int64_t kMaxHeaderBytes = int64_t{16} << 20;

  // Messages call it `name`.
  static absl::StatusOr<std::shared_ptr<const File>> Open(const std::filesystem::path& path,
                                                          std::string_view name);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }
  // Changes when the file is replaced or written to.
  const std::string& version() const { return version_; }

  absl::Status Read(int64_t offset, absl::Span<uint8_t> to) const;
  // Allocates only for a range that the file has.
  absl::StatusOr<std::string> Read(int64_t offset, int64_t count) const;

  // InvalidArgument, naming this file.
  absl::Status Error(std::string_view message) const;

 private:
  File(int descriptor, std::string_view name) : descriptor_(descriptor), name_(Printable(name)) {}

  int descriptor_;
  std::string name_, version_;
  int64_t size_ = 0;
};

using SharedFile = std::shared_ptr<const File>;

}  // namespace ternd::checkpoint
