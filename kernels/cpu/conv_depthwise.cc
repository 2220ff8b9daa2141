#include "kernels/cpu/conv_depthwise.h"

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "kernels/cpu/conv_ends.h"
#include "kernels/cpu/conv_gather.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/split.h"

namespace ternd::cpu::depthwise {
namespace {

constexpr int64_t kBlockPixels = 128;

// The weight as F32 [taps][channels].
absl::StatusOr<const float*> Transposed(Context& context, const Matrix& weight) {
  Workspace& workspace = context.workspace;
  ABSL_ASSIGN_OR_RETURN(float* const taps, workspace.NewArray<float>(weight.columns));
  ABSL_ASSIGN_OR_RETURN(float* const result,
                        workspace.NewArray<float>(weight.rows * weight.columns));
  for (int64_t channel = 0; channel < weight.rows; ++channel) {
    Widen(weight.At(channel), weight.dtype, weight.columns, taps);
    for (int64_t tap = 0; tap < weight.columns; ++tap) {
      result[tap * weight.rows + channel] = taps[tap];
    }
  }
  return result;
}

// Points at the pixel under each tap, or at `zeros` in the padding.
void FindTaps(const Convolution& convolution, const Image& in, const Gatherer::Origin& origin,
              const std::byte* zeros, const std::byte** taps) {
  const auto& [depth, height, width] = convolution.axes;
  const Matrix pixels = in.AsMatrix();
  for (int64_t z = origin.z; z < origin.z + depth.reach(); z += depth.dilation) {
    for (int64_t y = origin.y; y < origin.y + height.reach(); y += height.dilation) {
      const bool inside = z >= 0 && z < in.size[0] && y >= 0 && y < in.height();
      const int64_t line = inside ? (origin.batch_entry * in.size[0] + z) * in.height() + y : 0;
      for (int64_t x = origin.x; x < origin.x + width.reach(); x += width.dilation) {
        *taps++ = inside && x >= 0 && x < in.width() ? pixels.At(line * in.width() + x) : zeros;
      }
    }
  }
}

}  // namespace

bool Takes(const Convolution& convolution) {
  return convolution.groups > 1 && convolution.groups == convolution.inputs &&
         convolution.groups == convolution.outputs;
}

absl::Status Convolve(Context& context, const ConvStep& step) {
  const Convolution& convolution = step.convolution;
  const int64_t channels = convolution.outputs;
  const Split blocks{step.out.pixels(), kBlockPixels};
  const Workspace::Scope scope(context.workspace);
  const Image& in = step.in;
  ABSL_ASSIGN_OR_RETURN(const float* const weights, Transposed(context, step.weight));
  ABSL_ASSIGN_OR_RETURN(const float* const zeros, NewZeros(context, 1, channels));
  ABSL_ASSIGN_OR_RETURN(const auto taps, context.NewScratch<const std::byte*>(convolution.taps()));
  constexpr int64_t kRun = 8;
  ABSL_ASSIGN_OR_RETURN(const auto sums, context.NewScratch<float>(kRun * channels));

  const Gatherer gatherer(convolution, in, 0);
  context.pool.ForEach(blocks.parts(), [&](int64_t block, int thread) {
    std::array<Gatherer::Origin, kBlockPixels> origins;
    gatherer.FindOrigins(blocks.First(block), absl::MakeSpan(origins.data(), blocks.Count(block)));
    const Split runs{blocks.Count(block), kRun};
    for (int64_t run = 0; run < runs.parts(); ++run) {
      for (int64_t i = 0; i < runs.Count(run); ++i) {
        FindTaps(convolution, in, origins[runs.First(run) + i],
                 reinterpret_cast<const std::byte*>(zeros), taps[thread]);
        SumTaps(absl::MakeConstSpan(taps[thread], convolution.taps()), in.dtype, weights,
                step.bias != nullptr ? step.bias : zeros, channels, sums[thread] + i * channels);
      }
      context.Store(sums[thread], runs.Count(run) * channels, step.out.dtype,
                    step.out.AsMatrix().At(blocks.First(block) + runs.First(run)));
    }
  });
  return absl::OkStatus();
}

}  // namespace ternd::cpu::depthwise
