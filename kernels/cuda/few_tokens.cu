// A cluster computes one slab of 64 outputs. Its warps share out the groups of inputs, and their
// sums are added in a fixed order.
#include <cooperative_groups.h>
#include <cuda_pipeline.h>

#include "kernels/cuda/expand.cuh"
#include "kernels/cuda/few_tokens.h"
#include "kernels/cuda/mma.cuh"

namespace ternd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxCluster = 8;
constexpr int kStrips = kSlabRows / 16;

struct Params {
  Operand x;
  WeightView weight;
  Matrix out;
  int* f16_overflow;
};

// A lane's share of a PackedGroup when one warp takes all of it, as four strips of 16 rows.
struct LaneWeights {
  uint4 codes[kStrips];
  uint32_t scales[kStrips];

  __device__ static LaneWeights Load(const PackedGroup& group) {
    LaneWeights lane;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int thread = strip * kWarp + Lane();
      lane.codes[strip] = __ldcs(reinterpret_cast<const uint4*>(group.codes[thread]));
      lane.scales[strip] = __ldcs(reinterpret_cast<const uint32_t*>(group.scales[thread / 4]));
    }
    return lane;
  }
};

// One group of every token. The padding keeps rows in different banks.
template <class Half, int kTokens>
using Activations = Half[kTokens][kGroupColumns + Octet::kSize];

template <class Half, int kTokens>
__device__ void StartCopy(const Matrix& x, int group, Activations<Half, kTokens>& to) {
  const int column = Lane() % 16 * Octet::kSize;
#pragma unroll
  for (int token = Lane() / 16; token < kTokens; token += 2) {
    if (token >= x.rows) break;  // What those rows hold reaches only sums that are not stored.
    __pipeline_memcpy_async(&to[token][column], x.At(token, group * kGroupColumns + column), 16);
  }
}

// The scale multiplies a group's sum rather than its weights, which is less work for few tokens.
template <class Half, int kTokens>
__device__ void AddGroup(const LaneWeights& weights, const Activations<Half, kTokens>& x,
                         float (&sums)[kStrips][kTokens / 8][4]) {
  float parts[kStrips][kTokens / 8][4] = {};
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint4 b[kTokens / 8];
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
      b[n] = LoadSquares(&x[8 * n + Lane() % 8][32 * quarter + Lane() / 8 * 8]);
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const uint4 codes = weights.codes[strip];
      const uint2 words = quarter < 2 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};
      uint32_t a[2][4];
      ExpandCodes(words, quarter % 2 * 2, a[0]);
      ExpandCodes(words, quarter % 2 * 2 + 1, a[1]);
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) {
        Mma16x8x16<Half>(parts[strip][n], a[0], b[n].x, b[n].y);
        Mma16x8x16<Half>(parts[strip][n], a[1], b[n].z, b[n].w);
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

template <class Half, int kTokens>
__global__ __launch_bounds__(kWarps* kWarp, 4) void FewTokensKernel(Params p) {
  __shared__ union alignas(16) {
    Activations<Half, kTokens> x[2];
    float sums[kTokens][kSlabRows + 4];
  } of_warp[kWarps];
  const auto cluster = cooperative_groups::this_cluster();
  const int blocks = cluster.num_blocks(), rank = cluster.block_rank();
  const int slab = blockIdx.x / blocks, warp = WarpIndex();
  const int share = rank * kWarps + warp, shares = blocks * kWarps;
  const int begin = p.weight.groups() * share / shares;
  const int end = p.weight.groups() * (share + 1) / shares;
  const PackedGroup* groups = p.weight.Slab(slab);
  auto& mine = of_warp[warp];

  // Weights are finished when they are loaded, so they can be on their way while the one before
  // this finishes.
  cudaTriggerProgrammaticLaunchCompletion();
  LaneWeights next;
  if (begin < end) {
    next = LaneWeights::Load(groups[begin]);
    if (Lane() == 0) PrefetchToL2(groups + begin, (end - begin) * sizeof(PackedGroup));
  }
  AwaitEarlierKernels();

  float sums[kStrips][kTokens / 8][4] = {};
  if (begin < end) StartCopy<Half, kTokens>(p.x.values, begin, mine.x[begin % 2]);
  __pipeline_commit();
  for (int group = begin; group < end; ++group) {
    const LaneWeights weights = next;
    if (group + 1 < end) {
      next = LaneWeights::Load(groups[group + 1]);
      StartCopy<Half, kTokens>(p.x.values, group + 1, mine.x[(group + 1) % 2]);
    }
    __pipeline_commit();
    __pipeline_wait_prior(1);
    __syncwarp();
    AddGroup<Half, kTokens>(weights, mine.x[group % 2], sums);
    __syncwarp();
  }

#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      mine.sums[i / 4 * 8 + Lane() % 4 * 2 + i % 2][strip * 16 + i % 4 / 2 * 8 + Lane() / 4] =
          sums[strip][i / 4][i % 4];
    }
  }
  cluster.sync();
  for (int i = rank * blockDim.x + threadIdx.x; i < p.x.tokens * kSlabRows;
       i += blocks * blockDim.x) {
    const int token = i / kSlabRows, row = slab * kSlabRows + i % kSlabRows;
    if (row >= p.weight.rows) continue;
    float sum = 0;
#pragma unroll
    for (int block = 0; block < kMaxCluster; ++block) {
      if (block >= blocks) break;
      const auto* theirs = cluster.map_shared_rank(of_warp, block);
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += theirs[w].sums[token][i % kSlabRows];
    }
    sum = sum * p.weight.steps[row] * (p.x.scales != nullptr ? p.x.scales[token] : 1);
    WithType(p.out.dtype, [&]<class T>(T) {
      ReportOverflow<T>(sum, p.f16_overflow);
      *reinterpret_cast<T*>(p.out.At(token, row)) = static_cast<T>(sum);
    });
  }
  cluster.sync();  // No block may leave while another reads its sums.
}

template <class Half>
auto KernelFor(int64_t tokens) {
  return tokens <= 8 ? FewTokensKernel<Half, 8> : FewTokensKernel<Half, kFewTokens>;
}

}  // namespace

absl::Status LaunchFewTokens(const Operand& x, const WeightView& weight, const Matrix& out,
                             const Queue& queue) {
  // Split until there are two blocks for each multiprocessor, or one group for each warp.
  int cluster = 1;
  while (cluster < kMaxCluster && weight.slabs() * cluster < 2 * queue.multiprocessors &&
         2 * cluster * kWarps <= weight.groups()) {
    cluster *= 2;
  }
  const auto kernel =
      x.values.dtype == DType::kF16 ? KernelFor<F16>(x.tokens) : KernelFor<BF16>(x.tokens);
  return Launch(kernel, {dim3(weight.slabs() * cluster), kWarps * kWarp, 0, cluster}, queue,
                {x, weight, out, queue.f16_overflow});
}

}  // namespace ternd::cuda
