#pragma once

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/sm90/attention_kernel.cuh"

// Accurate attention: both products in F16 or BF16, straight from the caller's tensors.
namespace ternd::cuda::sm90 {

template <class HalfType, class Weights, int kHeadDim, int kTileKeys>
class Format16 {
 public:
  using Half = HalfType;
  static constexpr int kDim = kHeadDim, kKeys = kTileKeys, kChannels = std::min(kDim, 256);
  static constexpr bool kHstu = Weights::kHstu, kOnlyEven = kKeys > MaskTiles::kMaxKeys;
  static constexpr int kPanelChannels = kTileRowBytes / 2, kPanelBytes = kKeys * kTileRowBytes;
  static constexpr int kStageBytes = kDim / kPanelChannels * kPanelBytes;
  // In registers the queries are read once, and make room early for those of the next task.
  static constexpr bool kCopiesQueries =
      kKeys <= 128 && kDim <= (Weights::kNeedsManyRegisters ? 64 : 128);
  // Short products fall into step unless the warpgroups take turns to start them (H200).
  static constexpr bool kTakesTurns = kCopiesQueries;
  static constexpr int kQueryCopyBytes = 0;

  struct Source {
    CUtensorMap keys, values;

    static absl::StatusOr<Source> For(const AttentionArgs& args) {
      Source source;
      ABSL_ASSIGN_OR_RETURN(source.keys, MakeHeadsMap(args.step.k, 1, kKeys / args.plan.cluster));
      ABSL_ASSIGN_OR_RETURN(source.values, MakeHeadsMap(args.step.v, 1, kKeys / args.plan.cluster));
      return source;
    }

    __device__ void Prefetch() const {
      cute::prefetch_tma_descriptor(&keys);
      cute::prefetch_tma_descriptor(&values);
    }
    __device__ void LoadKeys(const AttentionTask& task, int key, int cluster,
                             Destination to) const {
      Load<kDim>(keys, task, key, 0, cluster, to);
    }
    __device__ void LoadValues(const AttentionTask& task, int key, int cluster,
                               Destination to) const {
      Load<kChannels>(values, task, key, task.first_channel, cluster, to);
    }

    template <int kWidth>
    __device__ static void Load(const CUtensorMap& map, const AttentionTask& task, int first_key,
                                int first_channel, int cluster, Destination to) {
      const int mine = cluster > 1 ? ClusterRank() * kKeys / kCluster : 0;
      const int token = static_cast<int>(task.sequence.first_key) + first_key + mine;
      const int entry = static_cast<int>(task.sequence.batch_entry);
      to.Expect(kWidth / kPanelChannels * kPanelBytes);
#pragma unroll
      for (int panel = 0; panel < kWidth / kPanelChannels; ++panel) {
        const Destination part = to + (panel * kPanelBytes + mine * kTileRowBytes);
        const int byte = 2 * first_channel + panel * kTileRowBytes;
        if (cluster > 1) {
          part.Broadcast(map, byte, task.key_head, token, entry);
        } else {
          part.Load(map, byte, task.key_head, token, entry);
        }
      }
    }
  };

  __device__ Format16(const LaneRows& rows, const std::byte* queries)
      : queries_(queries), weigher_(rows, {rows.args.step.scale, rows.args.step.scale}) {
    if constexpr (kCopiesQueries) {
      const int row = threadIdx.x % kWarpgroup / kWarp * 16 + Lane() % 16;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int byte = step % kStepsPerTileRow * kStepBytes + Lane() / 16 * 16;
        reinterpret_cast<uint4&>(query_copy_[step]) =
            LoadSquares(queries + step / kStepsPerTileRow * kQueryPanelBytes + Swizzled(row, byte));
      }
    }
  }

  __device__ void StartScores(const std::byte* tile) {
    const TileDescriptor keys(tile);
    if constexpr (kCopiesQueries) Pin(query_copy_);
    Batch([&] {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int panel = step / kStepsPerTileRow, offset = step % kStepsPerTileRow * kStepBytes;
        const TileDescriptor b = keys + (panel * kPanelBytes + offset);
        if constexpr (kCopiesQueries) {
          Wgmma<Half, kKeys>::Start(scores_, query_copy_[step], b, step > 0);
        } else {
          Wgmma<Half, kKeys>::Start(scores_, queries_ + (panel * kQueryPanelBytes + offset), b,
                                    step > 0);
        }
      }
    });
  }

  __device__ void Expect(const KeyTile& tile) { weigher_.Expect(tile); }

  template <bool kFirst>
  __device__ void Weigh(const VisibleKeys<kKeys>& keys) {
    auto shrink = [&](const float (&factors)[2]) {
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) sums[i] *= factors[RowOf(i)];
    };
    auto pack = [&](int i, float a, float b) { weights_[i / 8][i / 2 % 4] = Pack<Half>(a, b); };
    Pin(scores_);
    Pin(sums);
    weigher_.template Weigh<kFirst, kKeys>(scores_, keys, shrink, pack);
    Pin(sums);
    Pin(weights_);
  }

  __device__ void StartValues(const std::byte* tile) {
    const TileDescriptor values(tile, kPanelBytes);
    Batch([&] {
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        Wgmma<Half, kChannels, /*kTransposeB=*/true>::Start(
            sums, weights_[step], values + step * 16 * kTileRowBytes, true);
      }
    });
  }

  __device__ void Finish(float (&multipliers)[2]) {
    Pin(sums);
#pragma unroll
    for (int row = 0; row < 2; ++row) multipliers[row] = weigher_.Finish(row);
  }

  __device__ double Level(int row) const { return weigher_.Level(row); }

  float sums[kChannels / 2] = {};

 private:
  static constexpr int kSteps = kDim * 2 / kStepBytes;

  TileDescriptor queries_;
  alignas(16) uint32_t query_copy_[kCopiesQueries ? kSteps : 1][4];
  Weights weigher_;
  float scores_[kKeys / 2] = {};  // Left unset, they make ptxas spill at head size 256.
  uint32_t weights_[kKeys / 16][4];
};

template <class Half, template <int> class Weights, int kDim, int kKeys>
AttentionKernel Kernel16() {
  return KernelOf<Format16<Half, Weights<kKeys>, kDim, kKeys>>();
}

// Narrower heads are padded with zeros by TMA. Tiles are as long as registers and memory allow.
template <class Half, template <int> class Weights>
AttentionKernel KernelForDim(const AttendStep& step) {
  const int64_t dim = std::max(step.q.dim, step.v.dim);
  if (dim <= 64) return Kernel16<Half, Weights, 64, 128>();
  if (dim <= 128) return Kernel16<Half, Weights, 128, 128>();
  if (dim <= 192) return Kernel16<Half, Weights, 192, 112>();
  if (step.q.dim <= 256) return Kernel16<Half, Weights, 256, 80>();
  return Kernel16<Half, Weights, 512, 32>();
}

}  // namespace ternd::cuda::sm90
