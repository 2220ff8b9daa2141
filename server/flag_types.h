#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Values of command-line flags, with the functions through which Abseil reads and prints them.
namespace ternd {

// A number of bytes with an optional unit: 4096, 512KiB, 64MiB, 8GiB or 1TiB.
struct ByteSize {
  int64_t bytes = 0;
};

bool AbslParseFlag(std::string_view text, ByteSize* size, std::string* error);
std::string AbslUnparseFlag(ByteSize size);

// auto, cpu, cuda or cuda:N.
struct DeviceChoice {
  enum class Kind : uint8_t { kAuto, kCpu, kCuda };

  Kind kind = Kind::kAuto;
  int gpu_index = 0;
};

bool AbslParseFlag(std::string_view text, DeviceChoice* choice, std::string* error);
std::string AbslUnparseFlag(DeviceChoice choice);

}  // namespace ternd
