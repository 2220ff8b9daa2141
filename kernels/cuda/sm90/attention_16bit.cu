// Accurate attention: both products in F16 or BF16, straight from the caller's tensors.
#include "kernels/cuda/sm90/attention_kernel.cuh"
#include "kernels/cuda/sm90/softmax.cuh"

namespace ternd::cuda::sm90 {
namespace {

template <class Half, int kHeadDim, int kTileKeys>
class Format16 {
 public:
  static constexpr int kDim = kHeadDim, kKeys = kTileKeys;
  static constexpr int kPanels = kDim * 2 / kTileRowBytes;
  static constexpr int kPanelBytes = kKeys * kTileRowBytes;
  static constexpr int kTileBytes = kPanels * kPanelBytes;
  static constexpr int kQueryCopyBytes = 0;

  struct Source {
    CUtensorMap keys, values;

    __device__ void LoadKeys(const AttentionTask& task, int tile, Ring& ring) const {
      Load(keys, task, tile, ring.Fill(kTileBytes));
    }
    __device__ void LoadValues(const AttentionTask& task, int tile, Ring& ring) const {
      Load(values, task, tile, ring.Fill(kTileBytes));
    }

    __device__ static void Load(const CUtensorMap& map, const AttentionTask& task, int tile,
                                Destination to) {
      const int first = ClusterRank() * kKeys / kCluster;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        (to + panel * kPanelBytes + first * kTileRowBytes)
            .Broadcast(map, panel * kTileRowBytes, tile * kKeys + first, task.head, task.batch);
      }
    }
  };

  __device__ Format16(const std::byte* queries, const float (&log2_scales)[2])
      : queries_(queries), softmax_(log2_scales) {}

  __device__ void StartScores(const std::byte* tile) {
    const TileDescriptor keys(tile);
    Batch([&] {
#pragma unroll
      for (int step = 0; step < kPanels * kStepsPerTileRow; ++step) {
        const int panel = step / kStepsPerTileRow, offset = step % kStepsPerTileRow * kStepBytes;
        Wgmma<Half, kKeys>::Start(scores_, queries_ + (panel * kQueryPanelBytes + offset),
                                  keys + (panel * kPanelBytes + offset), step > 0);
      }
    });
  }

  __device__ void Weigh(int visible_keys = kKeys) {
    Pin(scores_);
    if (visible_keys < kKeys) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (i / 4 * 8 + i % 2 >= visible_keys - Lane() % 4 * 2) scores_[i] = -INFINITY;
      }
    }
    softmax_.Weigh(scores_);
    Pin(scores_);
  }

  __device__ void PackWeights() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      weights_[i / 4][i % 4] = Pack<Half>(scores_[2 * i], scores_[2 * i + 1]);
    }
  }

  __device__ void StartValues(const std::byte* tile) {
    const TileDescriptor values(tile, kPanelBytes);
    Pin(sums);
    softmax_.Rescale(sums);
    Pin(sums);
    Pin(weights_);
    Batch([&] {
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        Wgmma<Half, kDim, /*kTransposeB=*/true>::Start(sums, weights_[step],
                                                       values + step * 16 * kTileRowBytes, true);
      }
    });
  }

  __device__ void Finish(float (&multipliers)[2]) {
    Pin(sums);
#pragma unroll
    for (int row = 0; row < 2; ++row) multipliers[row] = Inverse(softmax_.Total(row));
  }

  float sums[kDim / 2] = {};

 private:
  TileDescriptor queries_;
  OnlineSoftmax<Half> softmax_;
  float scores_[kKeys / 2] = {};  // Left unset, they make ptxas spill at head size 256.
  uint32_t weights_[kKeys / 16][4];
};

template <class Format>
absl::Status LaunchWith(const AttentionArgs& args, const Queue& queue) {
  typename Format::Source source;
  ABSL_ASSIGN_OR_RETURN(source.keys, MakeHeadsMap(args.k, Format::kKeys / kCluster));
  ABSL_ASSIGN_OR_RETURN(source.values, MakeHeadsMap(args.v, Format::kKeys / kCluster));
  return LaunchAttentionKernel<Format>(args, source, queue);
}

// Smaller heads are padded with zeros by TMA. Tiles are as long as the registers allow.
template <class Half>
absl::Status LaunchForDim(const AttentionArgs& args, const Queue& queue) {
  if (args.q.dim <= 64) return LaunchWith<Format16<Half, 64, 192>>(args, queue);
  if (args.q.dim <= 128) return LaunchWith<Format16<Half, 128, 192>>(args, queue);
  return LaunchWith<Format16<Half, kMaxHeadDim, 80>>(args, queue);
}

}  // namespace

absl::Status LaunchAttention(const AttentionArgs& args, const Queue& queue) {
  return args.q.dtype == DType::kF16 ? LaunchForDim<F16>(args, queue)
                                     : LaunchForDim<BF16>(args, queue);
}

}  // namespace ternd::cuda::sm90
