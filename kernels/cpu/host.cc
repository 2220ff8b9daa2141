#include "kernels/cpu/host.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string_view>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace ternd::cpu {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

// From a file with lines of the form "key: value".
std::optional<std::string> ReadField(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Buffer> AllocateHost(int64_t bytes) {
  // Linux may grant more than it has, and kill the process when the pages are touched.
  static const int64_t limit = TotalMemory();
  const bool huge = bytes >= kHugePage;
  void* data = nullptr;
  if (bytes > limit || posix_memalign(&data, huge ? kHugePage : kBufferAlignment, bytes) != 0) {
    return absl::ResourceExhaustedError(absl::StrFormat("the host cannot spare %d bytes", bytes));
  }
  // The rows of a tile lie many small pages apart. This is only advice, so it may fail.
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
  return Buffer(static_cast<std::byte*>(data), [](std::byte* memory) { std::free(memory); });
}

int64_t TotalMemory() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

absl::StatusOr<int64_t> AvailableMemory() {
  const std::string field = ReadField("/proc/meminfo", "MemAvailable").value_or("");
  int64_t kibibytes = 0;
  if (!absl::SimpleAtoi(absl::StripSuffix(field, " kB"), &kibibytes)) {
    return absl::UnavailableError("/proc/meminfo does not give MemAvailable");
  }
  return kibibytes * 1024;
}

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

std::string ProcessorName() { return ReadField("/proc/cpuinfo", "model name").value_or("CPU"); }

}  // namespace ternd::cpu
