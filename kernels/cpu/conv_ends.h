#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/core/image_steps.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/simd/pixels.h"

// What comes before and after the sums of a convolution, whichever algorithm makes them. Memory
// comes from the workspace.
namespace ternd::cpu {

absl::StatusOr<float*> NewZeros(Context& context, int64_t rows, int64_t columns);

absl::StatusOr<Activation> ActivationOf(Context& context, const ConvStep& step);

// The activation of `image`, in F32. Without one it is `image` itself.
absl::StatusOr<Image> Activated(Context& context, const Image& image, const Activation& activation);

// Adds the bias and the residual, stores the results, and takes their moments.
//
// Pixels are totalled in slots, and the slots in order. So the bits do not depend on the threads as
// long as the slots do not, and one task fills each slot's share of a channel.
class ConvFinisher {
 public:
  static absl::StatusOr<ConvFinisher> Make(Context& context, const ConvStep& step, int64_t slots);

  // From any thread, once for each pixel and channel. Overwrites the sums.
  void Finish(const PixelSums& sums, int64_t slot) const;

  // Asks for the memory that Finish() will touch.
  void Prefetch(const PixelSums& sums) const;

  // After the last Finish().
  void StoreMoments() const;

 private:
  ConvFinisher(Context& context, const ConvStep& step, int64_t slots)
      : context_(context), step_(step), slots_(slots) {}

  Context& context_;
  const ConvStep& step_;
  int64_t slots_;
  float* bias_ = nullptr;    // In the steps of the result.
  float* totals_ = nullptr;  // [slots][values, squares][outputs], if there are moments to take.
};

}  // namespace ternd::cpu
