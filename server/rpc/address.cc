#include "server/rpc/address.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace ternd {

bool IsUnix(std::string_view address) {
  return address.starts_with("unix:") || address.starts_with("unix-abstract:");
}

bool IsLocal(std::string_view address) {
  const std::string_view host = address.substr(0, address.rfind(':'));
  return IsUnix(address) || host == "127.0.0.1" || host == "[::1]" || host == "localhost";
}

bool IsLiveSocketFile(std::string_view address) {
  if (!absl::ConsumePrefix(&address, "unix:")) return false;
  sockaddr_un peer{.sun_family = AF_UNIX};
  address.copy(peer.sun_path, sizeof(peer.sun_path) - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  // EAGAIN comes from a listener whose backlog is full.
  const bool live = connect(probe, reinterpret_cast<const sockaddr*>(&peer), sizeof(peer)) == 0 ||
                    errno == EAGAIN;
  close(probe);
  return live;
}

std::string WithPort(std::string_view address, int port) {
  if (IsUnix(address) || !address.ends_with(":0")) return std::string(address);
  return absl::StrCat(address.substr(0, address.size() - 1), port);
}

}  // namespace ternd
