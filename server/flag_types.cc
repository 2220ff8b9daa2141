#include "server/flag_types.h"

#include <limits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace ternd {
namespace {

struct Unit {
  std::string_view suffix;
  int64_t bytes;
};

constexpr Unit kUnits[] = {
    {"TiB", int64_t{1} << 40}, {"GiB", 1 << 30}, {"MiB", 1 << 20}, {"KiB", 1 << 10}, {"", 1}};

}  // namespace

bool AbslParseFlag(std::string_view text, ByteSize* size, std::string* error) {
  for (const auto& [suffix, bytes] : kUnits) {
    std::string_view digits = text;
    int64_t count = 0;
    if (absl::ConsumeSuffix(&digits, suffix) && absl::SimpleAtoi(digits, &count) && count >= 0 &&
        count <= std::numeric_limits<int64_t>::max() / bytes) {
      size->bytes = count * bytes;
      return true;
    }
  }
  *error = "it must be a whole number of bytes, KiB, MiB, GiB or TiB, such as 8GiB";
  return false;
}

std::string AbslUnparseFlag(ByteSize size) {
  for (const auto& [suffix, bytes] : kUnits) {
    if (size.bytes >= bytes && size.bytes % bytes == 0) {
      return absl::StrCat(size.bytes / bytes, suffix);
    }
  }
  return "0";
}

bool AbslParseFlag(std::string_view text, DeviceChoice* choice, std::string* error) {
  using enum DeviceChoice::Kind;
  int index = 0;
  if (text == "auto" || text == "cpu") {
    *choice = {text == "auto" ? kAuto : kCpu};
    return true;
  }
  if (text == "cuda" ||
      (absl::ConsumePrefix(&text, "cuda:") && absl::SimpleAtoi(text, &index) && index >= 0)) {
    *choice = {kCuda, index};
    return true;
  }
  *error = "it must be auto, cpu, cuda or cuda:N";
  return false;
}

std::string AbslUnparseFlag(DeviceChoice choice) {
  using enum DeviceChoice::Kind;
  if (choice.kind == kCuda) return absl::StrCat("cuda:", choice.gpu_index);
  return choice.kind == kAuto ? "auto" : "cpu";
}

}  // namespace ternd
