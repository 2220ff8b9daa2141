#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/core/portable.h"
#include "kernels/core/steps.h"

// Cuts an AttendStep into tasks for persistent blocks. How a sequence is cut depends on its own
// sizes alone, so its result has the same bits in any batch.
namespace ternd::cuda {

inline constexpr int kTaskRows = 128;
inline constexpr int kMaxParts = 32;

// What a kernel takes at a time.
struct TileShape {
  int keys;
  int channels;  // Of the values. Wider ones take several tasks.
};

// A block's share: the rows are queries of one sequence, each in a few heads that share their keys.
struct AttentionTask {
  Sequence sequence;
  int query_tile, head_pack;  // Which, of the sequence's.
  int key_head, first_channel;
  int rows;  // 0 for a cluster's second block, if the first has the last queries.
  // Where tasks would leave blocks idle, several share out the keys and leave partial results.
  int part, parts;
  int64_t first_partial;  // That of row r is at first_partial + r * parts + part.
};

struct TaskRow {
  int query, head;
};

// Consecutive tasks of one sequence, and the same of each later batch entry that has no run.
struct TaskRun {
  Sequence sequence;
  unsigned first_index;        // In the plan, where each part has an index.
  unsigned first_task, tasks;  // In the sequence.
  unsigned parts;
  unsigned query_spans;  // A span is a tile of queries for each block of a cluster.
  unsigned band;         // See AttentionPlan::Task().
  int most_rows;
  int64_t first_partial;
};

struct AttentionPlan {
  TileShape tile;
  int cluster;  // Blocks that share their keys and values.
  int packed_heads, tile_queries;
  unsigned packs_per_key_head, passes;
  unsigned columns;  // Tasks on the same queries: one for each pack of heads and pass of channels.
  bool even;         // Whether every query sees every key of its batch entry.

  unsigned indices, first_split_index;
  int64_t partials;
  int run_count;
  // The runs are here if they fit, which saves most calls an upload.
  TaskRun few_runs[2];
  const TaskRun* many_runs;

  // The columns of a sequence go in bands whose keys and values fit L2, and in a band the last
  // queries go first, since under a causal mask they take longest.
  TERND_HOST_DEVICE AttentionTask Task(unsigned index, int rank) const {
    const TaskRun& run = RunOf(index);
    const unsigned in_run = (index - run.first_index) / run.parts;
    const unsigned copy = in_run / run.tasks, number = run.first_task + in_run % run.tasks;
    const unsigned first_column = number / (run.band * run.query_spans) * run.band;
    const unsigned in_band = number - first_column * run.query_spans;
    const unsigned band = std::min(run.band, columns - first_column);
    const unsigned column = first_column + in_band % band;

    AttentionTask task{run.sequence};
    task.sequence.index += copy;
    task.sequence.batch_entry += copy;
    task.query_tile = static_cast<int>(run.query_spans - 1 - in_band / band) * cluster + rank;
    task.head_pack = static_cast<int>(column / passes);
    task.key_head = static_cast<int>(column / passes / packs_per_key_head);
    task.first_channel = static_cast<int>(column % passes) * tile.channels;
    const int queries = static_cast<int>(run.sequence.queries) - task.query_tile * tile_queries;
    task.rows = std::clamp(queries, 0, tile_queries) * packed_heads;
    task.part = static_cast<int>((index - run.first_index) % run.parts);
    task.parts = static_cast<int>(run.parts);
    task.first_partial =
        run.first_partial + (int64_t{in_run} * cluster + rank) * run.most_rows * run.parts;
    return task;
  }

  TERND_HOST_DEVICE TaskRow Row(int query_tile, int head_pack, int row) const {
    const int query = packed_heads == 1 ? row : row / packed_heads;
    return {query_tile * tile_queries + query, (head_pack - query) * packed_heads + row};
  }

  // Rows beyond the task's repeat its last.
  TERND_HOST_DEVICE TaskRow Row(const AttentionTask& task, int row) const {
    return Row(task.query_tile, task.head_pack, std::min(row, task.rows - 1));
  }

  TERND_HOST_DEVICE const TaskRun& RunOf(unsigned index) const {
    const TaskRun* first = many_runs != nullptr ? many_runs : few_runs;
    for (int count = run_count; count > 1; count -= count / 2) {
      if (first[count / 2].first_index <= index) first += count / 2;
    }
    return *first;
  }
};

struct PlannedAttention {
  AttentionPlan plan;
  std::vector<TaskRun> runs;  // What `plan.many_runs` must point to a copy of, unless it is empty.
};

// Returns InvalidArgument if the step has too many tokens or tasks to count in 31 bits.
absl::StatusOr<PlannedAttention> PlanAttention(const AttendStep& step, TileShape tile,
                                               int multiprocessors);

}  // namespace ternd::cuda
