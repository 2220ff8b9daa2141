#include "kernels/cuda/conv/convolve.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "kernels/cuda/conv/direct.h"
#include "kernels/cuda/conv/filter.h"
#include "kernels/cuda/conv/gemm.h"
#include "kernels/cuda/conv/image_map.h"
#include "kernels/cuda/conv/rewrite.h"
#include "kernels/cuda/conv/tiling.h"

namespace ternd::cuda {
namespace conv {
namespace {

// A block of a filter with fewer weights than this wastes more than tensor cores gain.
constexpr int64_t kFewestBlockWeights = 64;

// So that the GEMM's indices fit 32 bits, with room for padding.
constexpr int64_t kMostIndices = int64_t{1} << 30;

// With few inputs, a block is mostly zeros unless it takes a whole line of taps. Groups that do not
// fill half a chunk need a copy of the image in any case.
bool RepaysMergingTaps(const Convolution& convolution) {
  constexpr int64_t kMostMergedChannels = 512;
  const int64_t channels = convolution.inputs / convolution.groups;
  return channels < (convolution.groups > 1 ? kHalfChunk : kHalfChunk / 2) &&
         channels * convolution.axes[2].kernel <= kMostMergedChannels;
}

bool GemmTakes(const ConvStep& step, const Convolution& convolution) {
  const int64_t groups = convolution.groups;
  const int64_t block_weights = std::min<int64_t>(convolution.inputs / groups, kChunkChannels) *
                                std::min<int64_t>(convolution.outputs / groups, kSlabOutputs);
  const int64_t largest =
      std::max({step.in.pixels(), step.out.pixels(), 2 * kChunkChannels * convolution.inputs,
                kSlabOutputs * convolution.outputs, convolution.weights_per_output()});
  return block_weights >= kFewestBlockWeights && largest < kMostIndices && CanUnfold(convolution);
}

// `step` has a filter, packed in `operands`. If it is to `merge_taps`, that is for the merged ones.
absl::Status MultiplyImage(const ConvStep& step, DType operands, bool merge_taps,
                           Workspace& workspace, const Queue& queue) {
  GemmArgs args{.step = step, .factor = step.SumFactor()};
  ABSL_ASSIGN_OR_RETURN(args.activation, ActivationOf(step, workspace, queue));
  if (merge_taps) args.step.convolution = WithMergedTaps(step.convolution);
  args.tile = ChooseTile(args.step, queue.multiprocessors);

  const int64_t channels = step.in.channels / step.convolution.groups;
  const bool readable = step.in.dtype == operands && !merge_taps &&
                        channels == ReadableChannels(step.convolution) &&
                        (step.norm.weight == nullptr || args.tile.patches);
  if (!readable) {
    ABSL_ASSIGN_OR_RETURN(const RewrittenImage rewritten,
                          Rewrite(step, args.activation, operands, merge_taps, workspace, queue));
    args.step.in = rewritten.image;
    args.activation = {};
    args.image_step = rewritten.step;
  }
  return LaunchGemm(args, workspace, queue);
}

absl::Status ConvolveWithWeight(ConvStep step, Workspace& workspace, const Queue& queue) {
  const bool merge_taps = RepaysMergingTaps(step.convolution);
  const Convolution packed = merge_taps ? WithMergedTaps(step.convolution) : step.convolution;
  if (!GemmTakes(step, packed)) return LaunchDirect(step, workspace, queue);

  const DType operands = step.in.dtype == DType::kBF16 ? DType::kBF16 : DType::kF16;
  ABSL_ASSIGN_OR_RETURN(std::byte* const filter, workspace.Allocate(FilterBytes(packed)));
  ABSL_RETURN_IF_ERROR(LaunchPackFilter(packed, step.weight, operands, filter, queue));
  step.filter = filter;
  return MultiplyImage(step, operands, merge_taps, workspace, queue);
}

}  // namespace
}  // namespace conv

int64_t FilterBytes(const Convolution& convolution) {
  return conv::FilterLayout(convolution).bytes();
}

absl::Status PackFilter(const Convolution& convolution, const Matrix& weight, std::byte* filter,
                        const Queue& queue) {
  return conv::LaunchPackFilter(convolution, weight, DType::kF16, filter, queue);
}

absl::Status Convolve(const ConvStep& step, Workspace& workspace, const Queue& queue) {
  const Workspace::Scope scope(workspace);
  if (step.filter == nullptr) return conv::ConvolveWithWeight(step, workspace, queue);
  return conv::MultiplyImage(step, DType::kF16, false, workspace, queue);
}

}  // namespace ternd::cuda
