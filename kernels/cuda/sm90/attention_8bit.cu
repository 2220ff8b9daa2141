// Fast attention: q k^T in int8, and the weighted sum of values in FP8.
//
// It takes no exponential of a score. The bits of a positive FP8 number, read as an integer, are
// close to eight times its logarithm, so one multiply-add and a rounding turn a score into the bits
// of its weight. That is off by 3.2% (RMS), where rounding the true weight would be off by 2.7%.
#include "kernels/cuda/sm90/attention_kernel.cuh"
#include "kernels/ops/rotation.h"

namespace ternd::cuda::sm90 {
namespace {

struct QuantizedSource {
  const QuantizedKv* tiles;
  int heads, tiles_per_head;

  static absl::StatusOr<QuantizedSource> For(const AttentionArgs& args) {
    return QuantizedSource{reinterpret_cast<const QuantizedKv*>(args.quantized_kv),
                           static_cast<int>(args.step.k.heads),
                           CeilDiv<int>(args.step.k.tokens, QuantizedKv::kKeys)};
  }

  __device__ void Prefetch() const {}
  __device__ void LoadKeys(const AttentionTask& task, int key, int cluster, Destination to) const {
    Load(Tile(task, key).keys, cluster, to);
  }
  __device__ void LoadValues(const AttentionTask& task, int key, int cluster,
                             Destination to) const {
    Load(Tile(task, key).values, cluster, to);
  }

  __device__ const QuantizedKv& Tile(const AttentionTask& task, unsigned key) const {
    const int64_t head = task.sequence.batch_entry * heads + task.key_head;
    return tiles[head * tiles_per_head + key / QuantizedKv::kKeys];
  }

  template <class Part>
  __device__ static void Load(const Part& part, int cluster, Destination to) {
    constexpr int kShare = sizeof(Part) / kCluster;
    to.Expect(sizeof(Part));
    if (cluster == 1) return to.Copy(&part, sizeof(Part));
    const int first = ClusterRank() * kShare;
    (to + first).Broadcast(reinterpret_cast<const std::byte*>(&part) + first, kShare);
  }
};

// Two numbers that count in F16's smallest steps, rounded to integers, and no less than 0.
__device__ uint32_t PackCounts(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <class Half>
class Format8 {
 public:
  using Source = QuantizedSource;
  static constexpr int kDim = QuantizedKv::kDim, kKeys = QuantizedKv::kKeys, kChannels = kDim;
  static constexpr bool kHstu = false, kOnlyEven = true, kCopiesQueries = true, kTakesTurns = false;
  static constexpr int kStageBytes = sizeof(QuantizedKv::Values);
  static constexpr int kQueryCopyBytes = kQueryPanelBytes;
  static_assert(kDim == kTileRowBytes && kKeys == kTileRowBytes);

  // Quantises each query into a panel that follows the 16-bit ones.
  __device__ Format8(const LaneRows& rows, std::byte* queries)
      : queries_(queries + kQueryBytes<Format8>) {
    constexpr int kOctets = kDim / Octet::kSize / 4;
    auto channel = [](int octet) { return (4 * octet + Lane() % 4) * Octet::kSize; };
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = threadIdx.x % kWarpgroup / kWarp * 16 + Lane() / 4 + 8 * row;
      Octet x[kOctets];
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const std::byte* panel = queries + 2 * i / kOctets * kQueryPanelBytes;
        x[i] = LoadOctet(
            reinterpret_cast<const Half*>(panel + Swizzled(query, 2 * channel(i) % kTileRowBytes)));
        largest = Fold(largest, x[i], LargestMagnitude{});
      }
      const float step = ExactStep(ReduceLanes<4>(largest, LargestMagnitude{}), kLargestInt8);
      query_steps_[row] = step * fminf(rows.args.step.scale * kLog2E, FLT_MAX);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        *reinterpret_cast<uint2*>(queries + kQueryBytes<Format8> + Swizzled(query, channel(i))) =
            PackInt8(x[i], Inverse(step));
      }
    }
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::sync(kWarpgroup, threadIdx.x / kWarpgroup);
  }

  __device__ void StartScores(const std::byte* tile) {
    const TileDescriptor keys(tile);
    Batch([&] {
#pragma unroll
      for (int step = 0; step < kStepsPerTileRow; ++step) {
        Wgmma<int8_t, kKeys>::Start(scores_, queries_ + step * kStepBytes, keys + step * kStepBytes,
                                    step > 0);
      }
    });
    const auto& stored = *reinterpret_cast<const QuantizedKv::Keys*>(tile);
    key_step_ = stored.key_step;
    tile_value_step_ = stored.value_step;
  }

  __device__ void Expect(const KeyTile& /*tile*/) {}

  // A tile's weights are relative to its own best score, so each tile has all of FP8's range.
  // Keys beyond the end need no mask, since they repeat the last key and their values count
  // nothing.
  template <bool kFirst>
  __device__ void Weigh(const VisibleKeys<kKeys>& /*keys*/) {
    constexpr float kCodesPerOctave = 8, kCountUnit = 0x1p-24F;
    constexpr float kTopCode = 126;  // 448, the largest in FP8.
    // A tile further below the best so far loses range instead, or the sums could overflow.
    constexpr float kDeepestOctaves = 24;
    // Likewise, values below this share of the largest so far count as that large.
    constexpr float kSmallestShare = 0x1p-50F;
    // Steeper than this, rounding could pass the top code. Only the order of scores is left by
    // then.
    constexpr float kSteepestOctaves = 0.25F;

    Pin(scores_);
    int top[2][4];  // Four chains to a row, so that none waits for its last step.
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) {
      int& chain = top[RowOf(i)][i / 4 % 4];
      const int a = scores_[i], b = scores_[i + 1];
      chain = i < 16 ? max(a, b) : __vimax3_s32(chain, a, b);
    }
    highest_value_step_ = fmaxf(highest_value_step_, tile_value_step_);
    const float value_step =
        LargestMagnitude{}(tile_value_step_, highest_value_step_ * kSmallestShare);
    step_change_ = value_step_ * Inverse(value_step);
    value_step_ = value_step;

    float slope[2], offset[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int mine = max(__vimax3_s32(top[row][0], top[row][1], top[row][2]), top[row][3]);
      const float best = ReduceLanes<4>(static_cast<float>(mine), Largest{});
      const float octaves = query_steps_[row] * key_step_;
      const float own_level = best * octaves;
      highest_level_[row] = fmaxf(highest_level_[row], own_level);
      const float level = fmaxf(own_level, highest_level_[row] - kDeepestOctaves);
      level_change_[row] = Exp2(level_[row] - level);
      level_[row] = level;
      slope[row] = fminf(octaves, kSteepestOctaves) * (kCodesPerOctave * kCountUnit);
      offset[row] = fmaf(-best, slope[row],
                         (kTopCode + kCodesPerOctave * __fsub_rn(own_level, level)) * kCountUnit);
    }
    auto code = [&](int i) {
      return fmaf(static_cast<int32_t>(scores_[i]), slope[RowOf(i)], offset[RowOf(i)]);
    };
    auto pair = [&](int i) { return PackCounts(code(i), code(i + 1)); };
    // A thread's scores are for keys 2q, 2q + 1, 8 + 2q and 9 + 2q of each 16, where the product
    // expects 4q to 4q + 3. The values are stored in the order that makes up for it.
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const int at = i / 2 * 8 + i % 2 * 2;
      weights_[i / 4][i % 4] = __byte_perm(pair(at), pair(at + 4), 0x6420);
    }
    Pin(weights_);
  }

  // FP8 products keep only about 14 bits of their sum, so each tile starts from zero.
  __device__ void StartValues(const std::byte* tile) {
    AddTile();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      total_factor_[row] = level_change_[row];
      sum_factor_[row] = level_change_[row] * step_change_;
    }
    const TileDescriptor values(tile);
    Pin(sums);
    Pin(weights_);
    Batch([&] {
#pragma unroll
      for (int step = 0; step < kStepsPerTileRow; ++step) {
        Wgmma<FP8, QuantizedKv::kValueRows>::Start(tile_sums_, weights_[step],
                                                   values + step * kStepBytes, step > 0);
      }
    });
  }

  __device__ void Finish(float (&multipliers)[2]) {
    AddTile();
#pragma unroll
    for (int row = 0; row < 2; ++row) multipliers[row] = value_step_ * Inverse(totals_[row]);
  }

  __device__ double Level(int row) const { return double{level_[row]} + __log2f(totals_[row]); }

  // In units of the latest tile that was added.
  float sums[kDim / 2] = {};

 private:
  __device__ void AddTile() {
    Pin(tile_sums_);
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i)
      sums[i] = fmaf(sums[i], sum_factor_[RowOf(i)], tile_sums_[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      totals_[row] = fmaf(totals_[row], total_factor_[row], tile_sums_[kDim / 2 + 2 * row]);
    }
  }

  TileDescriptor queries_;
  float query_steps_[2];  // In octaves of weight.

  // Of the tile being weighed. Its top weight stands for 2^level.
  float key_step_, tile_value_step_;
  uint32_t scores_[kKeys / 2];
  float level_[2] = {-INFINITY, -INFINITY}, highest_level_[2] = {-INFINITY, -INFINITY};
  float value_step_ = 0, highest_value_step_ = 0;
  float level_change_[2], step_change_;

  // Of the tile whose values are being multiplied. The factors bring earlier sums to its units.
  uint32_t weights_[kStepsPerTileRow][4];
  float tile_sums_[QuantizedKv::kValueRows / 2] = {};
  float sum_factor_[2] = {}, total_factor_[2] = {};

  float totals_[2] = {};
};

}  // namespace

AttentionKernel FastKernel(const AttentionArgs& args) {
  return args.step.q.dtype == DType::kF16 ? KernelOf<Format8<F16>>() : KernelOf<Format8<BF16>>();
}

}  // namespace ternd::cuda::sm90
