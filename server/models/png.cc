#include "server/models/png.h"

#include <png.h>

#include "absl/strings/str_format.h"

namespace ternd {

absl::StatusOr<std::string> EncodePng(std::string_view rgb, int64_t height, int64_t width) {
  auto fits = [](int64_t side) { return side > 0 && side <= PNG_USER_WIDTH_MAX; };
  if (!fits(height) || !fits(width) || std::ssize(rgb) != height * width * 3) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d bytes are not an RGB image of height %d and width %d", rgb.size(), height, width));
  }
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(width),
                  .height = static_cast<png_uint_32>(height),
                  .format = PNG_FORMAT_RGB,
                  .flags = PNG_IMAGE_FLAG_FAST};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string file(size, 0);
  if (png_image_write_to_memory(&image, file.data(), &size, 0, rgb.data(), 0, nullptr) == 0) {
    return absl::InternalError(absl::StrFormat("libpng failed: %s", image.message));
  }
  file.resize(size);
  return file;
}

}  // namespace ternd
