#include "tests/server/server_process.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace ternd {
namespace {

// The word that follows `key`, or nothing.
std::string After(const std::string& text, const std::string& key) {
  const size_t found = text.find(key);
  if (found == std::string::npos) return "";
  const size_t start = found + key.size();
  return text.substr(start, text.find_first_of(" \n", start) - start);
}

std::string FetchMetrics(uint16_t port) {
  const int connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const absl::Cleanup hang_up = [&] { close(connection); };
  const sockaddr_in peer{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  PCHECK(connect(connection, reinterpret_cast<const sockaddr*>(&peer), sizeof(peer)) == 0);
  constexpr std::string_view kRequest = "GET /metrics HTTP/1.0\r\n\r\n";
  PCHECK(write(connection, kRequest.data(), kRequest.size()) > 0);
  std::string page;
  std::array<char, 4096> piece{};
  for (ssize_t size = 0; (size = read(connection, piece.data(), piece.size())) > 0;) {
    page.append(piece.data(), size);
  }
  return page;
}

}  // namespace

ServerProcess::ServerProcess(const std::vector<std::string>& flags) {
  const std::filesystem::path program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("ternd");
  std::vector<const char*> argv = {program.c_str(), "--listen=127.0.0.1:0",
                                   "--metrics_listen=127.0.0.1:0"};
  for (const std::string& flag : flags) argv.push_back(flag.c_str());
  argv.push_back(nullptr);

  std::array<int, 2> ends{};
  PCHECK(pipe2(ends.data(), O_CLOEXEC) == 0);
  pid_ = fork();
  PCHECK(pid_ >= 0);
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    execv(argv[0], const_cast<char* const*>(argv.data()));
    _exit(127);
  }
  close(ends[1]);
  output_ = fdopen(ends[0], "r");

  while (address_.empty() && ReadLine()) address_ = After(log_, "ternd ready: grpc=");
  metrics_address_ = After(log_, " metrics=");
  device_ = After(log_, " device=");
}

ServerProcess::~ServerProcess() {
  if (output_ != nullptr) {
    EXPECT_EQ(Stop(), 0) << log_;
  }
}

bool ServerProcess::ReadLine() {
  std::array<char, 4096> line{};
  if (std::fgets(line.data(), line.size(), output_) == nullptr) return false;
  log_ += line.data();
  return true;
}

double ServerProcess::Metric(std::string_view series) const {
  const std::string page = FetchMetrics(std::stoi(After(metrics_address_, ":")));
  const std::string value = After(page, absl::StrCat("\n", series, " "));
  return value.empty() ? NAN : std::stod(value);
}

int ServerProcess::Stop() {
  kill(pid_, SIGTERM);
  while (ReadLine()) {
  }
  std::ignore = std::fclose(std::exchange(output_, nullptr));
  int status = 0;
  waitpid(pid_, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace ternd
