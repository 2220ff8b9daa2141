// One block for the keys of each tile, and one for its values.
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/sm90/attention.h"
#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/ops/rotation.h"

namespace ternd::cuda::sm90 {
namespace {

constexpr int kDim = QuantizedKv::kDim, kKeys = QuantizedKv::kKeys;
constexpr int kThreads = 256;
constexpr int kLanesPerKey = kDim / Octet::kSize;
constexpr int kKeysPerPass = kThreads / kLanesPerKey;
constexpr int kPasses = kKeys / kKeysPerPass;

struct Params {
  Heads k, v;
  QuantizedKv* tiles;
  int tiles_per_head;
};

// A thread's eight channels of one key in each pass. Keys beyond the end repeat the last.
template <class Half>
class TilePart {
 public:
  __device__ TilePart(const Heads& x, int head, int tile)
      : head_(reinterpret_cast<const Half*>(
                  x.At(head / static_cast<int>(x.heads), head % static_cast<int>(x.heads), 0)) +
              channel()),
        token_stride_(x.token_stride),
        tokens_(x.tokens),
        first_token_(tile * kKeys) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      packed[pass] = Load(min(first_token_ + key(pass), tokens_ - 1));
    }
  }

  __device__ static int channel() { return threadIdx.x % kLanesPerKey * Octet::kSize; }
  __device__ static int key(int pass) { return pass * kKeysPerPass + threadIdx.x / kLanesPerKey; }
  __device__ bool Has(int key) const { return first_token_ + key < tokens_; }

  // The mean of a few tokens, spread over the head and the same for all its tiles. It leaves out
  // each channel's extremes, so that one outlier does not reach every tile.
  __device__ Octet SampleMean() const {
    __shared__ alignas(16) float samples[kKeysPerPass][kDim], mean[kDim];
    const int64_t token = int64_t{tokens_} * (2 * key(0) + 1) / (2 * kKeysPerPass);
    StoreOctet(&samples[key(0)][channel()], Unpack<Half>(Load(token)));
    __syncthreads();
    if (threadIdx.x < kDim) {
      float sum = 0;
      float low = fminf(samples[0][threadIdx.x], samples[1][threadIdx.x]);
      float high = fmaxf(samples[0][threadIdx.x], samples[1][threadIdx.x]);
#pragma unroll
      for (int i = 2; i < kKeysPerPass; ++i) {
        const float x = samples[i][threadIdx.x];
        sum += fminf(fmaxf(x, low), high);  // The middle one of the three.
        low = fminf(low, x);
        high = fmaxf(high, x);
      }
      mean[threadIdx.x] = sum / (kKeysPerPass - 2);
    }
    __syncthreads();
    return LoadOctet(&mean[channel()]);
  }

  // How far this thread's values are from `centre`, at the most.
  __device__ float Reach(const Octet& centre) const {
    uint4 low = packed[0], high = packed[0];
#pragma unroll
    for (int pass = 1; pass < kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = reinterpret_cast<const Pair<Half>*>(&packed[pass])[i];
        auto& least = reinterpret_cast<Pair<Half>*>(&low)[i];
        auto& most = reinterpret_cast<Pair<Half>*>(&high)[i];
        least = __hmin2_nan(least, pair);
        most = __hmax2_nan(most, pair);
      }
    }
    return Fold(Fold(0, Unpack<Half>(low) - centre, LargestMagnitude{}),
                Unpack<Half>(high) - centre, LargestMagnitude{});
  }

  uint4 packed[kPasses];

 private:
  __device__ uint4 Load(int64_t token) const {
    return *reinterpret_cast<const uint4*>(head_ + token * token_stride_);
  }

  const Half* head_;
  int64_t token_stride_;
  int tokens_, first_token_;
};

// Taking one vector from every key moves all of a query's scores alike, which softmax ignores.
// Keys often share a large one, and it would use up the 8 bits.
template <class Half>
__device__ float QuantizeKeys(const TilePart<Half>& part, std::byte* to) {
  __shared__ float scratch[kWarp];
  const Octet mean = part.SampleMean();
  const float step =
      ExactStep(ReduceBlock(part.Reach(mean), LargestMagnitude{}, scratch), kLargestInt8);
  const float multiplier = 1 / step;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    *reinterpret_cast<uint2*>(to + Swizzled(part.key(pass), part.channel())) =
        PackInt8(Unpack<Half>(part.packed[pass]) - mean, multiplier);
  }
  return step;
}

// The key whose value goes in a place of a row: the order of a thread's scores.
__device__ int KeyAt(int place) {
  return place / 16 * 16 + place % 16 / 4 * 2 + place % 4 / 2 * 8 + place % 2;
}

template <class Half>
__device__ float QuantizeValues(const TilePart<Half>& part, std::byte* to) {
  __shared__ float scratch[kWarp];
  __shared__ uint4 staged[kKeys][kLanesPerKey];
  // The keys of one square then lie in different banks.
  auto octet = [&](int key, int index) {
    return &staged[key][index ^ (key / 16 % 4 * 2 + key % 2)];
  };
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    *octet(part.key(pass), part.channel() / Octet::kSize) =
        part.Has(part.key(pass)) ? part.packed[pass] : uint4{};
  }
  const float step =
      ExactStep(ReduceBlock(part.Reach({}), LargestMagnitude{}, scratch), kLargestFp8);
  const float multiplier = 1 / step;

  // In each round a warp transposes 64 places of 8 channels, and a lane gets 16 places of one.
#pragma unroll
  for (int round = 0; round < 4; ++round) {
    const int index = threadIdx.x / kWarp * 2 + round / 2, first_place = round % 2 * 64;
    const int square = Lane() / 8, row = Lane() % 8;
    uint32_t words[4];
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
      const int key = KeyAt(first_place + row / 2 * 16 + 4 * word + 2 * square + row % 2);
      const Octet x =
          Unpack<Half>(LoadSquares</*kTranspose=*/true>(octet(key, index))) * multiplier;
      words[word] = PackFp8(x[0], x[1], x[2], x[3]);
      words[word + 1] = PackFp8(x[4], x[5], x[6], x[7]);
    }
    const int channel = index * Octet::kSize + Lane() / 4;
    *reinterpret_cast<uint4*>(to + Swizzled(channel, first_place + Lane() % 4 * 16)) = {
        words[0], words[1], words[2], words[3]};
  }

  static_assert((QuantizedKv::kValueRows - kDim) * kKeys == kThreads * sizeof(uint32_t));
  const int place = Lane() * 4;
  auto one = [&](int i) { return part.Has(KeyAt(place + i)) ? 1.0F : 0.0F; };
  *reinterpret_cast<uint32_t*>(to + Swizzled(kDim + threadIdx.x / kWarp, place)) =
      PackFp8(one(0), one(1), one(2), one(3));
  return step;
}

template <class Half>
__global__ __launch_bounds__(kThreads, 4) void QuantizeKvKernel(const __grid_constant__ Params p) {
  AwaitEarlierKernels();
  const bool values = blockIdx.x % 2 == 1;
  // From the end, so that the heads that attention starts with are still in L2.
  const int index = (gridDim.x - 1 - blockIdx.x) / 2;
  const TilePart<Half> part(values ? p.v : p.k, index / p.tiles_per_head, index % p.tiles_per_head);
  QuantizedKv& tile = p.tiles[index];
  const float step =
      values ? QuantizeValues(part, tile.values.matrix) : QuantizeKeys(part, tile.keys.matrix);
  if (threadIdx.x == 0) (values ? tile.keys.value_step : tile.keys.key_step) = step;
}

}  // namespace

absl::StatusOr<const std::byte*> QuantizeKv(const Heads& k, const Heads& v, Workspace& workspace,
                                            const Queue& queue) {
  Params p{k, v, nullptr, CeilDiv<int>(k.tokens, kKeys)};
  const int64_t tiles = k.batch * k.heads * p.tiles_per_head;
  ABSL_ASSIGN_OR_RETURN(p.tiles, workspace.NewArray<QuantizedKv>(tiles));
  const auto kernel = k.dtype == DType::kF16 ? QuantizeKvKernel<F16> : QuantizeKvKernel<BF16>;
  ABSL_RETURN_IF_ERROR(Launch(kernel, {dim3(2 * tiles), kThreads}, queue, p));
  return reinterpret_cast<const std::byte*>(p.tiles);
}

}  // namespace ternd::cuda::sm90
