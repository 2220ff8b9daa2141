// A cluster takes a run of bands, which are half slabs, and its blocks share out the inputs. A
// block copies its part of x to shared memory once. Each warp streams some groups of one band
// through its registers, and their sums are added in a fixed order.
#include <cooperative_groups.h>
#include <cuda_pipeline.h>

#include <algorithm>

#include "kernels/cuda/expand.cuh"
#include "kernels/cuda/few_tokens.h"
#include "kernels/cuda/mma.cuh"

namespace ternd::cuda {
namespace {

constexpr int kStripRows = 16;
constexpr int kStrips = 2;  // To a band. With one, reading x would take longer than the products.
constexpr int kBandRows = kStrips * kStripRows;
constexpr int kBandsPerSlab = kSlabRows / kBandRows;
constexpr int kMaxWarps = 16;
constexpr int kMaxCluster = 8;
constexpr int kAhead = 3;  // Groups that a warp has on their way.
// The padding of each keeps the tokens in different banks.
constexpr int kPaddedBandRows = kBandRows + 4;
constexpr int kTokenPadding = 16;

struct Params {
  Operand x;
  WeightView weight;
  Matrix out;
  int* f16_overflow;
  int clusters;
  int shares;       // Warps to a band in each block.
  int token_bytes;  // In shared memory.
};

// Part `index` of `count` nearly equal parts of a range.
struct Range {
  int begin, end;

  __device__ Range Part(int index, int count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
  __device__ int size() const { return end - begin; }
};

// A lane's share of one band of a PackedGroup.
struct LaneWeights {
  uint4 codes[kStrips];
  uint32_t scales[kStrips];

  __device__ void Load(const PackedGroup& group, int band) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int thread = (band % kBandsPerSlab * kStrips + strip) * kWarp + Lane();
      codes[strip] = __ldcs(reinterpret_cast<const uint4*>(group.codes[thread]));
      scales[strip] = __ldcs(reinterpret_cast<const uint32_t*>(group.scales[thread / 4]));
    }
  }
};

template <int kTokens>
using Sums = float[kStrips][kTokens / 8][4];

// The scale multiplies a group's sum rather than its weights, which is less work for few tokens.
// `x` has the address of this lane's row in each run of eight tokens.
template <class Half, int kTokens>
__device__ void AddGroup(const LaneWeights& weights, const std::byte* (&x)[kTokens / 8],
                         Sums<kTokens>& sums) {
  Sums<kTokens> parts = {};
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint4 b[kTokens / 8];
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n, x[n - 1] += 32 * sizeof(Half)) b[n] = LoadSquares(x[n]);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const uint4 codes = weights.codes[strip];
        uint32_t a[4];
        ExpandCodes(quarter < 2 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w},
                    quarter % 2 * 2 + step, a);
#pragma unroll
        for (int n = 0; n < kTokens / 8; ++n) {
          Mma16x8x16<Half>(parts[strip][n], a, step == 0 ? b[n].x : b[n].z,
                           step == 0 ? b[n].y : b[n].w);
        }
      }
    }
  }
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const float2 scales = Unpack<F16>(weights.scales[strip]);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      sums[strip][i / 4][i % 4] += parts[strip][i / 4][i % 4] * (i % 4 < 2 ? scales.x : scales.y);
    }
  }
}

__device__ void CopyTokens(const Params& p, Range groups, std::byte* to) {
  const int bytes = groups.size() * kGroupColumns * 2;
  for (int token = WarpIndex(); token < p.x.tokens; token += blockDim.x / kWarp) {
    const std::byte* from = p.x.values.At(token, groups.begin * kGroupColumns);
#pragma unroll 4
    for (int at = Lane() * 16; at < bytes; at += kWarp * 16) {
      __pipeline_memcpy_async(to + token * p.token_bytes + at, from + at, 16);
    }
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

template <class Half, int kTokens>
__global__ __launch_bounds__(kMaxWarps* kWarp,
                             1) void FewTokensKernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) std::byte shared[];
  const auto cluster = cooperative_groups::this_cluster();
  const int blocks = cluster.num_blocks(), rank = cluster.block_rank();
  const int warp = WarpIndex(), tokens = p.x.tokens;
  const Range bands =
      Range{0, CeilDiv(p.weight.rows, kBandRows)}.Part(blockIdx.x / blocks, p.clusters);
  const Range block_groups = Range{0, p.weight.groups()}.Part(rank, blocks);
  const int band = bands.begin + warp / p.shares;
  const Range groups = band < bands.end ? block_groups.Part(warp % p.shares, p.shares) : Range{};
  const PackedGroup* slab = p.weight.Slab(band / kBandsPerSlab);
  if (blocks > 1) __cluster_barrier_arrive_relaxed();

  // Weights are finished when they are loaded, so they can be on their way while the kernel before
  // this one finishes.
  LaneWeights ahead[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) {
    if (i < groups.size()) ahead[i].Load(slab[groups.begin + i], band);
  }
  const float step = band < bands.end ? p.weight.steps[band * kBandRows + Lane()] : 0;
  AwaitEarlierKernels();
  const float scale = p.x.scales != nullptr && Lane() < tokens ? p.x.scales[Lane()] : 1;
  CopyTokens(p, block_groups, shared);

  const std::byte* x[kTokens / 8];
#pragma unroll
  for (int n = 0; n < kTokens / 8; ++n) {
    x[n] = shared + min(8 * n + Lane() % 8, tokens - 1) * p.token_bytes +
           ((groups.begin - block_groups.begin) * kGroupColumns + Lane() / 8 * 8) * sizeof(Half);
  }
  Sums<kTokens> sums = {};
  for (int first = groups.begin; first < groups.end; first += kAhead) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i >= groups.end) break;
      AddGroup<Half, kTokens>(ahead[i], x, sums);
      if (first + i + kAhead < groups.end) ahead[i].Load(slab[first + i + kAhead], band);
    }
  }

  // Each block gathers the sums of some tokens, as [warp][sending block][token][row].
  using BandSums = float[kPaddedBandRows];
  auto* gathered = reinterpret_cast<BandSums*>(shared + tokens * p.token_bytes);
  const int block_tokens = CeilDiv(tokens, blocks), shift = __ffs(blocks) - 1;
  if (blocks > 1) __cluster_barrier_wait();
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const int token = i / 2 * 8 + Lane() % 4 * 2 + i % 2;
    float* to = cluster.map_shared_rank(
        gathered, token & (blocks - 1))[(warp * blocks + rank) * block_tokens + (token >> shift)];
    const float token_scale = __shfl_sync(kAllLanes, scale, token);
#pragma unroll
    for (int eighth = 0; eighth < kBandRows / 8; ++eighth) {
      const int row = 8 * eighth + Lane() / 4;
      const float sum = sums[eighth / 2][i / 2][eighth % 2 * 2 + i % 2] *
                        __shfl_sync(kAllLanes, step, row) * token_scale;
      if (token < tokens) to[row] = sum;
    }
  }
  blocks > 1 ? cluster.sync() : __syncthreads();

  const int row = band * kBandRows + Lane(), senders = p.shares * blocks;
  if (band >= bands.end || row >= p.weight.rows) return;
  for (int place = warp % p.shares; place * blocks + rank < tokens; place += p.shares) {
    const BandSums* from = gathered + warp / p.shares * senders * block_tokens + place;
    float sum = 0;
#pragma unroll 4
    for (int sender = 0; sender < senders; ++sender) sum += from[sender * block_tokens][Lane()];
    WithType(p.out.dtype, [&]<class T>(T) {
      ReportOverflow<T>(sum, p.f16_overflow);
      *reinterpret_cast<T*>(p.out.At(place * blocks + rank, row)) = static_cast<T>(sum);
    });
  }
}

template <class Half>
auto KernelFor(int64_t tokens) {
  return tokens <= 8 ? FewTokensKernel<Half, 8> : FewTokensKernel<Half, kFewTokens>;
}

// The more blocks share out the inputs, the less of x each must copy.
int ClusterSize(int bands, int groups, int multiprocessors) {
  constexpr int kEnoughGroups = 12;  // Fewer to a block gain nothing (H200).
  constexpr int kMostGroups = 32;    // That shared memory holds.
  auto fits_one_wave = [&](int size) {
    return CeilDiv(bands, kMaxWarps) * size <= multiprocessors;
  };
  int size = 1;
  while (size < kMaxCluster &&
         groups > size * (fits_one_wave(2 * size) ? kEnoughGroups : kMostGroups)) {
    size *= 2;
  }
  return size;
}

}  // namespace

// The split depends on the weight alone, so a token's result does not depend on the others.
absl::Status LaunchFewTokens(const Operand& x, const WeightView& weight, const Matrix& out,
                             const Queue& queue) {
  const int bands = CeilDiv(weight.rows, kBandRows);
  const int cluster = ClusterSize(bands, weight.groups(), queue.multiprocessors);
  // A cluster cannot span two groups of multiprocessors, so large ones leave some of each unused.
  const int blocks = cluster > 2 ? queue.multiprocessors * 7 / 8 : queue.multiprocessors;
  Params p{x, weight, out, queue.f16_overflow};
  p.clusters = std::clamp(blocks / cluster, CeilDiv(bands, kMaxWarps), bands);
  const int block_bands = CeilDiv(bands, p.clusters);
  const int block_groups = CeilDiv(weight.groups(), cluster);
  p.shares = std::min(kMaxWarps / block_bands, block_groups);
  p.token_bytes = block_groups * kGroupColumns * 2 + kTokenPadding;

  const int warps = block_bands * p.shares;
  const int shared_bytes = x.tokens * p.token_bytes +
                           warps * RoundUp(x.tokens, cluster) * kPaddedBandRows * sizeof(float);
  const auto kernel =
      x.values.dtype == DType::kF16 ? KernelFor<F16>(x.tokens) : KernelFor<BF16>(x.tokens);
  return Launch(kernel, {dim3(p.clusters * cluster), warps * kWarp, shared_bytes, cluster}, queue,
                p);
}

}  // namespace ternd::cuda
