// How the GPU's attention is cut into tasks. The plan is made on the host, so this needs no GPU.
#include <gtest/gtest.h>

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "kernels/cuda/attention/plan.h"
#include "kernels/ops/visibility.h"
#include "tests/reference/synthetic.h"

namespace ternd::cuda {
namespace {

constexpr int kMultiprocessors = 132;
constexpr TileShape kTile = {.keys = 128, .channels = 128};

// Sequence, head, query and first channel.
using Place = std::tuple<int64_t, int, int, int>;

// For each place, the parts that compute it, and of how many each says it is one.
using Cut = std::map<Place, std::multiset<std::pair<int, int>>>;

Cut CutOf(const AttendStep& step) {
  PlannedAttention planned = *PlanAttention(step, kTile, kMultiprocessors);
  AttentionPlan& plan = planned.plan;
  if (!planned.runs.empty()) plan.many_runs = planned.runs.data();
  Cut cut;
  std::vector<bool> partial_is_taken(plan.partials);
  for (unsigned block = 0; block < plan.indices * plan.cluster; ++block) {
    const unsigned index = block / plan.cluster;
    const AttentionTask task = plan.Task(index, static_cast<int>(block % plan.cluster));
    EXPECT_EQ(task.parts > 1, index >= plan.first_split_index);
    for (int row = 0; row < task.rows; ++row) {
      const TaskRow at = plan.Row(task, row);
      EXPECT_EQ(task.key_head, at.head / GroupSize(step));
      EXPECT_LT(at.query, task.sequence.queries);
      cut[{task.sequence.index, at.head, at.query, task.first_channel}].emplace(task.part,
                                                                                task.parts);
      if (task.parts == 1) continue;
      const int64_t partial = task.first_partial + int64_t{row} * task.parts + task.part;
      EXPECT_FALSE(partial_is_taken.at(partial));
      partial_is_taken.at(partial) = true;
    }
  }
  return cut;
}

AttendStep Step(int64_t batch, int64_t key_heads, int64_t group, int64_t queries, int64_t keys,
                int64_t value_dim) {
  auto heads = [&](int64_t count, int64_t tokens, int64_t dim) {
    return Heads{.batch = batch, .heads = count, .tokens = tokens, .dim = dim};
  };
  return {.q = heads(key_heads * group, queries, 128),
          .k = heads(key_heads, keys, 128),
          .v = heads(key_heads, keys, value_dim)};
}

TEST(AttentionPlanTest, EveryRowIsComputedOnceFromAllOfItsParts) {
  reference::Random random(1);
  int split_rows = 0;
  for (int trial = 0; trial < 40; ++trial) {
    const bool jagged = trial % 2 == 1;
    AttendStep step = Step(jagged ? 1 : random.Between(1, 3), random.Between(1, 3),
                           random.Between(1, 6), random.Between(1, trial % 4 < 2 ? 20 : 1100),
                           random.Between(1, 9000), 64 * random.Between(1, 5));
    step.causal = static_cast<Causal>(random.Between(0, 3) % 3);
    std::vector<Sequence> sequences;
    for (int64_t first = 0; jagged && first < step.q.tokens; first += sequences.back().queries) {
      sequences.push_back({.index = std::ssize(sequences),
                           .first_query = first,
                           .queries = random.Between(0, step.q.tokens - first),
                           .keys = random.Between(0, step.k.tokens)});
    }
    step.sequences = jagged ? sequences.data() : nullptr;
    step.sequence_count = std::ssize(sequences);

    const Cut cut = CutOf(step);
    ASSERT_EQ(std::ssize(cut),
              step.q.batch * step.q.heads * step.q.tokens * CeilDiv(step.v.dim, kTile.channels));
    for (const auto& [place, parts] : cut) {
      const int count = static_cast<int>(parts.size());
      int next = 0;
      for (const auto& part : parts) ASSERT_EQ(part, std::pair(next++, count)) << "trial " << trial;
      split_rows += count > 1 ? 1 : 0;
    }
  }
  EXPECT_GT(split_rows, 0);
}

TEST(AttentionPlanTest, ASequenceIsCutTheSameWayInAnyBatch) {
  for (const int64_t queries : {1, 700, 2304}) {
    const Cut alone = CutOf(Step(1, 4, 2, queries, 4608, 128));
    const Cut in_batch = CutOf(Step(3, 4, 2, queries, 4608, 128));
    for (const auto& [place, parts] : alone) {
      Place last = place;
      std::get<0>(last) = 2;
      ASSERT_EQ(in_batch.at(last), parts);
    }
  }
}

TEST(AttentionPlanTest, RefusesWhatItCannotCount) {
  const AttendStep step = Step(int64_t{1} << 26, 4, 1, 1, 1, 8);
  EXPECT_TRUE(absl::IsInvalidArgument(PlanAttention(step, kTile, kMultiprocessors).status()));
}

}  // namespace
}  // namespace ternd::cuda
