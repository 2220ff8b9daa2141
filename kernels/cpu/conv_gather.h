#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "kernels/core/image_steps.h"

namespace ternd::cpu {

// Reads pieces of the unfolded image, which has a row for each output pixel and a column for each
// of an output's weights, and is never made whole.
class Gatherer {
 public:
  // Of an output pixel's first tap. It may lie in the padding.
  struct Origin {
    int64_t batch_entry, z, y, x;
  };

  // For one group. If the convolution upsamples, `part` is instead one of its four phases, each a
  // 2x2 convolution with as many pixels as `in`.
  Gatherer(const Convolution& convolution, const Image& in, int64_t part);

  // Of consecutive output pixels.
  void FindOrigins(int64_t first_pixel, absl::Span<Origin> origins) const;

  // Fills `to`, which has the image's type and at most kMostColumns columns, with those from
  // `first_column`. It gets zeros past the last of them, and in rows that have no origin.
  static constexpr int64_t kMostColumns = 512;
  void Gather(absl::Span<const Origin> origins, int64_t first_column, const Matrix& to) const;

 private:
  Image in_, out_;
  ConvAxis axes_[kImageAxes];
  int64_t first_channel_ = 0, channels_;
};

}  // namespace ternd::cpu
