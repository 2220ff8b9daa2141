#include "server/checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace ternd::checkpoint {

std::string Printable(std::string_view text) { return absl::CHexEscape(text.substr(0, 400)); }

absl::StatusOr<SharedFile> File::Open(const std::filesystem::path& path, std::string_view name) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, Printable(name));
  std::shared_ptr<File> file(new File(descriptor, name));
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return absl::ErrnoToStatus(errno, file->name_);
  if (!S_ISREG(status.st_mode)) return file->Error("it is not a regular file");
  file->size_ = status.st_size;
  file->version_ = absl::StrFormat("%d %d %d %d.%09d", status.st_dev, status.st_ino, status.st_size,
                                   status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  return file;
}

File::~File() { close(descriptor_); }

absl::Status File::Read(int64_t offset, absl::Span<uint8_t> to) const {
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_, to.data(), to.size(), offset);
    if (count == 0) return Error("it has become shorter since it was opened");
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::ErrnoToStatus(errno, name_);
    to.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::Read(int64_t offset, int64_t count) const {
  if (count > size_ - offset) {
    return Error(absl::StrFormat("it is truncated: it has %d bytes, and needs %d from byte %d on",
                                 size_, count, offset));
  }
  std::string bytes(count, 0);
  ABSL_RETURN_IF_ERROR(Read(offset, {reinterpret_cast<uint8_t*>(bytes.data()), bytes.size()}));
  return bytes;
}

absl::Status File::Error(std::string_view message) const {
  return absl::InvalidArgumentError(absl::StrCat(name_, ": ", message));
}

}  // namespace ternd::checkpoint
