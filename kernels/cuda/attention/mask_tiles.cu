#include "kernels/cuda/attention/key_bits.cuh"
#include "kernels/cuda/attention/mask_tiles.h"
#include "kernels/ops/visibility.h"

namespace ternd::cuda {
namespace {

constexpr int kWarps = 8;

struct Params {
  ScoresView<uint8_t> mask;
  int queries, keys;
  AttentionPlan plan;
  MaskTiles tiles;
  unsigned head_packs, query_tiles, key_tiles;  // 1 where the mask broadcasts.
};

// A block for each tile, and a warp for each row.
__global__ void CutMaskKernel(const __grid_constant__ Params p) {
  const unsigned key_tile = blockIdx.x % p.key_tiles, band = blockIdx.x / p.key_tiles;
  const unsigned query_tile = band % p.query_tiles, head_pack = band / p.query_tiles % p.head_packs;
  const unsigned sequence = band / p.query_tiles / p.head_packs;
  const int first_key = key_tile * p.plan.tile.keys;
  const int last_key = min(first_key + p.plan.tile.keys, p.keys) - 1;
  auto* bits = reinterpret_cast<uint4*>(p.tiles.bits) + int64_t{blockIdx.x} * p.tiles.rows;
  AwaitEarlierKernels();

  bool shows = false, hides = false;
#pragma unroll 4
  for (int row = WarpIndex(); row < p.tiles.rows; row += kWarps) {
    const TaskRow at = p.plan.Row(query_tile, head_pack, row);
    const uint8_t* flags = p.mask.At(sequence, at.head, min(at.query, p.queries - 1), 0);
    auto vote = [&](int quad_lane) {
      const int key = min(first_key + KeyOfBit(Lane(), quad_lane), last_key);
      const bool shown = __ldg(flags + key * p.mask.key_stride) != 0;
      (shown ? shows : hides) = true;
      return __ballot_sync(kAllLanes, shown);
    };
    const uint4 words = {vote(0), vote(1), vote(2), vote(3)};
    if (Lane() == 0) bits[row] = words;
  }
  const int summary = (__syncthreads_or(shows) ? MaskTiles::kShowsSome : 0) |
                      (__syncthreads_or(hides) ? MaskTiles::kHidesSome : 0);
  if (threadIdx.x == 0) p.tiles.summaries[blockIdx.x] = summary;
}

}  // namespace

absl::StatusOr<MaskTiles> CutMask(const AttendStep& step, const AttentionPlan& plan,
                                  Workspace& workspace, const Queue& queue) {
  const ScoresView<uint8_t>& mask = step.mask;
  Params p{mask, static_cast<int>(step.q.tokens), static_cast<int>(step.k.tokens), plan};
  int64_t count = 1;
  auto add_axis = [&](int64_t mask_stride, int64_t size, int64_t& stride) -> unsigned {
    if (mask_stride == 0) return 1;
    stride = count;
    count *= size;
    return size;
  };
  MaskTiles& tiles = p.tiles;
  p.key_tiles = add_axis(mask.key_stride, CeilDiv(p.keys, plan.tile.keys), tiles.key_stride);
  p.query_tiles =
      add_axis(mask.query_stride, CeilDiv(p.queries, plan.tile_queries), tiles.query_stride);
  p.head_packs = add_axis(mask.head_stride, step.q.heads / plan.packed_heads, tiles.head_stride);
  add_axis(mask.sequence_stride, SequenceCount(step), tiles.sequence_stride);

  const bool rows_differ =
      mask.query_stride != 0 || (mask.head_stride != 0 && plan.packed_heads > 1);
  tiles.rows = rows_differ ? std::min(p.queries, plan.tile_queries) * plan.packed_heads : 1;
  ABSL_ASSIGN_OR_RETURN(tiles.summaries, workspace.NewArray<uint8_t>(count));
  ABSL_ASSIGN_OR_RETURN(tiles.bits, workspace.NewArray<uint32_t>(count * tiles.rows * kQuad));
  ABSL_RETURN_IF_ERROR(Launch(CutMaskKernel, {dim3(count), kWarps * kWarp}, queue, p));
  return tiles;
}

}  // namespace ternd::cuda
