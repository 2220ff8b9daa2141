#pragma once

#include <sys/types.h>

#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

namespace ternd {

// The `ternd` that lies beside the running test, on loopback ports of its own. It uses the GPU
// where there is one, and dies with the thread that started it.
class ServerProcess {
 public:
  // Returns once the server is ready or has exited. `flags` override the defaults.
  explicit ServerProcess(const std::vector<std::string>& flags = {});
  ~ServerProcess();
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;

  // From the line that says it is ready; empty if it never was.
  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }
  const std::string& device() const { return device_; }

  // The value of a series such as `name{a="b"}`, or NaN if /metrics does not have it.
  double Metric(std::string_view series) const;

  // Sends SIGTERM, and returns the exit status as a shell would.
  int Stop();

  // What it has printed, which is complete after Stop().
  const std::string& log() const { return log_; }

 private:
  bool ReadLine();

  pid_t pid_ = -1;
  std::FILE* output_ = nullptr;  // Null once stopped.
  std::string log_, address_, metrics_address_, device_;
};

}  // namespace ternd
