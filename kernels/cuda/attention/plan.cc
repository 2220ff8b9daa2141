#include "kernels/cuda/attention/plan.h"

#include <functional>
#include <limits>

#include "absl/strings/str_format.h"
#include "kernels/ops/visibility.h"

namespace ternd::cuda {
namespace {

// Kernels add positions and windows in 32 bits.
constexpr int64_t kMostTokens = int64_t{1} << 29;
// It must fit half of L2, since each half keeps its own copy of what its multiprocessors read.
constexpr int64_t kBandBytes = int64_t{20} << 20;

// The most heads that divide a group and leave no more than a few of a task's rows unused.
int PackedHeads(int64_t group) {
  int heads = 16;
  while (group % heads != 0) --heads;
  return heads;
}

// Sharing keys halves the reads from L2, which pays unless it leaves a block without queries often.
int ClusterSize(const AttendStep& step, const AttentionPlan& plan) {
  const int64_t query_tiles = CeilDiv(step.q.tokens, plan.tile_queries);
  const bool pairs_up = query_tiles >= 32 || (query_tiles >= 4 && query_tiles % 2 == 0);
  return plan.even && pairs_up ? 2 : 1;
}

// Whether a sequence's first query sees far fewer keys than its last.
bool IsTriangular(const AttendStep& step, const Sequence& sequence) {
  if (step.causal == Causal::kTopLeft) return true;
  const bool causal = step.hstu.enabled ? step.hstu.mask.causal : step.causal != Causal::kNone;
  return causal && 2 * sequence.queries > sequence.keys;
}

// Into how many parts to split the `last` of a sequence's tasks, which do not fill a wave. Costs
// are in the time that a tile of keys takes (H200).
int ChooseParts(int64_t tasks, int64_t last, int64_t key_tiles, int rows, int workers) {
  constexpr double kMerge = 3;
  // In a large batch no block would have been idle, and then splitting only costs.
  constexpr double kMostWaste = 0.08;
  // Power limits a long call, and blocks that idle leave more of it to the others.
  constexpr double kLeastGain = 0.06;
  const double part_cost = 0.1 + 1.5 * rows / kTaskRows;
  auto time = [&](int64_t count, int parts) {
    return static_cast<double>(CeilDiv(count * parts, workers)) *
           (static_cast<double>(CeilDiv(key_tiles, parts)) + part_cost);
  };
  // Short parts are slow in a large batch, where they are all the tasks that there are.
  const int64_t fewest_tiles = last == tasks ? 4 : 2;
  int best = 1;
  double best_time = time(last, 1) - kLeastGain * time(tasks, 1);
  for (int parts = 2; parts <= std::min<int64_t>(key_tiles / fewest_tiles, kMaxParts); ++parts) {
    const double waste = static_cast<double>(last * (parts - 1)) * part_cost;
    if (waste > kMostWaste * static_cast<double>(tasks * key_tiles)) break;
    if (time(last, parts) + kMerge >= best_time) continue;
    best = parts;
    best_time = time(last, parts) + kMerge;
  }
  return best;
}

// Adds a run for the tasks of a sequence that stay whole, and one for those that are split.
void AddRuns(const AttendStep& step, const AttentionPlan& plan, const Sequence& sequence,
             int workers, std::vector<TaskRun>& runs) {
  const int64_t spans = CeilDiv(sequence.queries, plan.tile_queries * plan.cluster);
  const int64_t tasks = spans * plan.columns;
  const int rows =
      static_cast<int>(std::min<int64_t>(sequence.queries, plan.tile_queries)) * plan.packed_heads;
  int64_t band = int64_t{plan.packs_per_key_head} * plan.passes;
  int parts = 1;
  if (IsTriangular(step, sequence)) {
    const int64_t bytes = step.k.heads * sequence.keys * (step.k.dim + step.v.dim) * 2;
    band *= CeilDiv(step.k.heads, 1 + bytes / kBandBytes);
  } else {
    parts =
        ChooseParts(tasks, tasks % workers, CeilDiv(sequence.keys, plan.tile.keys), rows, workers);
  }
  auto add = [&](int64_t first, int64_t count, int run_parts) {
    if (count == 0) return;
    runs.push_back({.sequence = sequence,
                    .first_task = static_cast<unsigned>(first),
                    .tasks = static_cast<unsigned>(count),
                    .parts = static_cast<unsigned>(run_parts),
                    .query_spans = static_cast<unsigned>(spans),
                    .band = static_cast<unsigned>(band),
                    .most_rows = rows});
  };
  const int64_t split = parts > 1 ? tasks % workers : 0;
  add(0, tasks - split, 1);
  add(tasks - split, split, parts);
}

}  // namespace

absl::StatusOr<PlannedAttention> PlanAttention(const AttendStep& step, TileShape tile,
                                               int multiprocessors) {
  AttentionPlan plan{.tile = tile, .packed_heads = PackedHeads(GroupSize(step))};
  plan.tile_queries = kTaskRows / plan.packed_heads;
  plan.packs_per_key_head = GroupSize(step) / plan.packed_heads;
  plan.passes = CeilDiv(step.v.dim, tile.channels);
  plan.columns = step.q.heads / plan.packed_heads * plan.passes;
  plan.even = SeesEveryKey(step);
  plan.cluster = ClusterSize(step, plan);

  const int64_t copies = step.sequences == nullptr ? step.q.batch : 1;
  const int64_t query_tiles =
      step.q.batch * CeilDiv(step.q.tokens, plan.tile_queries) + step.sequence_count;
  const int64_t most_tasks = query_tiles * (step.q.heads / plan.packed_heads) * plan.passes;
  if (std::max(step.q.tokens, step.k.tokens) > kMostTokens ||
      most_tasks > std::numeric_limits<int>::max() / kMaxParts) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "attention on %d sequences, %d heads, %d queries and %d keys is too large for one call on "
        "a GPU; split the batch",
        SequenceCount(step), step.q.heads, step.q.tokens, step.k.tokens));
  }

  std::vector<TaskRun> runs;
  for (int64_t i = 0; i < SequenceCount(step) / copies; ++i) {
    AddRuns(step, plan, SequenceAt(step, i), multiprocessors / plan.cluster, runs);
  }
  // The longest tasks go first, so that the short ones even out the end.
  std::ranges::sort(runs, std::greater(), [](const TaskRun& run) {
    return std::pair(run.parts == 1, run.sequence.keys);
  });
  for (TaskRun& run : runs) {
    const int64_t indices = copies * run.tasks * run.parts;
    run.first_index = plan.indices;
    run.first_partial = plan.partials;
    plan.indices += indices;
    if (run.parts == 1) {
      plan.first_split_index = plan.indices;
    } else {
      plan.partials += indices * plan.cluster * run.most_rows;
    }
  }
  plan.run_count = static_cast<int>(runs.size());
  if (runs.size() <= std::size(plan.few_runs)) {
    std::ranges::copy(runs, plan.few_runs);
    runs.clear();
  }
  return PlannedAttention{plan, std::move(runs)};
}

}  // namespace ternd::cuda
