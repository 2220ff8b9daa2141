#include "kernels/cpu/conv_gather.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace ternd::cpu {
namespace {

// Columns whose values lie side by side in one line of the image. Offsets are from an origin.
struct Run {
  int64_t z, y;
  int64_t offset, bytes;  // Along the line, in bytes.
};

}  // namespace

Gatherer::Gatherer(const Convolution& convolution, const Image& in, int64_t part)
    : in_(in),
      out_(convolution.upsample ? in : convolution.ResultFor(in)),
      channels_(convolution.inputs / convolution.groups) {
  std::ranges::copy(convolution.axes, axes_);
  if (convolution.upsample) {
    axes_[1] = {.kernel = 2, .padding = 1 - part / 2};
    axes_[2] = {.kernel = 2, .padding = 1 - part % 2};
  } else {
    first_channel_ = part * channels_;
  }
}

void Gatherer::FindOrigins(int64_t first_pixel, absl::Span<Origin> origins) const {
  auto start = [&](int axis, int64_t index) {
    return index * axes_[axis].stride - axes_[axis].padding;
  };
  const int64_t width = out_.width();
  for (int64_t i = 0; i < std::ssize(origins);) {
    const int64_t line = (first_pixel + i) / width;
    const int64_t plane = line / out_.height();
    Origin origin{plane / out_.size[0], start(0, plane % out_.size[0]),
                  start(1, line % out_.height())};
    for (int64_t x = (first_pixel + i) % width; x < width && i < std::ssize(origins); ++x, ++i) {
      origin.x = start(2, x);
      origins[i] = origin;
    }
  }
}

void Gatherer::Gather(absl::Span<const Origin> origins, int64_t first_column,
                      const Matrix& to) const {
  const auto& [depth, height, width] = axes_;
  const int64_t size = SizeOf(in_.dtype);
  const int64_t per_line = width.kernel * channels_;
  const int64_t end = std::min(first_column + to.columns, depth.kernel * height.kernel * per_line);
  // Without dilation or groups, all the taps on a line make one run.
  const int64_t longest = width.dilation == 1 && channels_ == in_.channels ? per_line : channels_;
  std::array<Run, kMostColumns> all_runs;
  size_t count = 0;
  for (int64_t column = first_column; column < end;) {
    const int64_t line = column / per_line;
    const int64_t x = column % per_line / channels_ * width.dilation;
    const int64_t values = std::min(longest - column % longest, end - column);
    all_runs[count++] = {
        line / height.kernel * depth.dilation, line % height.kernel * height.dilation,
        (x * in_.channels + first_channel_ + column % channels_) * size, values * size};
    column += values;
  }

  const int64_t pixel_bytes = in_.channels * size;
  const int64_t line_bytes = in_.width() * pixel_bytes;
  for (int64_t row = 0; row < to.rows; ++row) {
    std::byte* next = to.At(row);
    for (const Run& run :
         absl::MakeConstSpan(all_runs.data(), row < std::ssize(origins) ? count : 0)) {
      const Origin& origin = origins[row];
      const int64_t z = origin.z + run.z, y = origin.y + run.y;
      const int64_t offset = origin.x * pixel_bytes + run.offset;
      const int64_t begin = std::max<int64_t>(offset, 0);
      const int64_t inside = std::min(offset + run.bytes, line_bytes) - begin;
      const bool any = inside > 0 && z >= 0 && z < in_.size[0] && y >= 0 && y < in_.height();
      if (!any || inside < run.bytes) std::memset(next, 0, run.bytes);
      if (any) {
        const int64_t line = (origin.batch_entry * in_.size[0] + z) * in_.height() + y;
        std::memcpy(next + (begin - offset), in_.data + line * line_bytes + begin, inside);
      }
      next += run.bytes;
    }
    std::fill(next, to.At(row, to.columns), std::byte{0});
  }
}

}  // namespace ternd::cpu
