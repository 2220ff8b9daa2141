#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace ternd {

// A PNG file of `rgb`, the bytes of [height, width, 3]. It is compressed for speed, not for size.
absl::StatusOr<std::string> EncodePng(std::string_view rgb, int64_t height, int64_t width);

}  // namespace ternd
