#include "kernels/cpu/attend_few.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/types/span.h"
#include "kernels/cpu/attend_rules.h"
#include "kernels/cpu/packed_head.h"
#include "kernels/cpu/simd/unpacked.h"
#include "kernels/cpu/split.h"
#include "kernels/cpu/visible_tile.h"
#include "kernels/ops/visibility.h"

namespace ternd::cpu {
namespace {

// A task's rows are all the queries of a sequence, in a few heads that share their keys.
constexpr int64_t kMostRows = 16;

// Of a sequence's keys. Each part costs a copy of the result.
constexpr int64_t kMostParts = 16;

// A sequence. Its cuts depend on its own sizes alone, so that its bits do too.
struct Job {
  Sequence sequence;
  Split heads;  // Of a group.
  Split keys;
  int64_t first_task, first_row;
};

// Reads keys and values where they lie. Tasks share out the keys, and their results are merged.
class FewQueries {
 public:
  FewQueries(Context& context, const AttendStep& step)
      : context_(context), step_(step), rules_(step), q_(Encoding::kF32, step.q.dim) {}

  absl::Status Run() {
    Workspace& workspace = context_.workspace;
    const Workspace::Scope scope(workspace);
    ABSL_RETURN_IF_ERROR(ListJobs());
    if (jobs_.empty()) return absl::OkStatus();
    gathered_.width = RoundUp(step_.v.dim, kStripWidth);
    ABSL_ASSIGN_OR_RETURN(gathered_.running, workspace.NewArray<RunningSoftmax>(rows_));
    ABSL_ASSIGN_OR_RETURN(gathered_.totals, workspace.NewArray<float>(rows_ * gathered_.width));
    ABSL_ASSIGN_OR_RETURN(queries_, context_.NewScratch<Word>(kMostRows * q_.words));
    ABSL_ASSIGN_OR_RETURN(scores_, context_.NewScratch<float>(kMostRows * kScoresStride));
    ABSL_ASSIGN_OR_RETURN(weights_, context_.NewScratch<Word>(kMostRows * kScoresStride));

    context_.pool.ForEach(tasks_, [&](int64_t task, int thread) {
      const Job& job = *std::prev(std::ranges::upper_bound(jobs_, task, {}, &Job::first_task));
      const int64_t number = task - job.first_task;
      const int64_t run = number / job.heads.parts();
      AttendPart(job, run / job.keys.parts(), number % job.heads.parts(), run % job.keys.parts(),
                 thread);
    });
    const int64_t heads = step_.q.heads;
    context_.pool.ForEachRow(
        std::ssize(jobs_) * heads, CeilDiv(rows_, std::ssize(jobs_) * heads) * gathered_.width,
        [&](int64_t task, int /*thread*/) { Finish(jobs_[task / heads], task % heads); });
    return absl::OkStatus();
  }

 private:
  absl::Status ListJobs() {
    ABSL_ASSIGN_OR_RETURN(Job* const jobs, context_.workspace.NewArray<Job>(SequenceCount(step_)));
    size_t count = 0;
    for (int64_t i = 0; i < SequenceCount(step_); ++i) {
      const Sequence sequence = SequenceAt(step_, i);
      if (!HasFewQueries(step_, sequence)) continue;
      // The heads of a task must see the same keys.
      const Split heads{GroupSize(step_),
                        step_.mask.head_stride == 0 ? kMostRows / sequence.queries : 1};
      // Even without keys, a task has to clear the totals.
      const int64_t span = std::max<int64_t>(sequence.keys, 1);
      const Split keys{span, RoundUp(CeilDiv(span, kMostParts), kKeyBlock)};
      jobs[count++] = {sequence, heads, keys, tasks_, rows_};
      tasks_ += step_.k.heads * heads.parts() * keys.parts();
      rows_ += keys.parts() * step_.q.heads * sequence.queries;
    }
    jobs_ = {jobs, count};
    return absl::OkStatus();
  }

  Gathered GatheredBy(const Job& job, int64_t part, int64_t head) const {
    return gathered_.From(job.first_row + (part * step_.q.heads + head) * job.sequence.queries);
  }

  void AttendPart(const Job& job, int64_t kv_head, int64_t pack, int64_t part, int thread) const {
    const Sequence& sequence = job.sequence;
    const int64_t queries = sequence.queries, heads = job.heads.Count(pack), rows = heads * queries;
    const int64_t first_head = kv_head * GroupSize(step_) + job.heads.First(pack);
    for (int64_t i = 0; i < heads; ++i) {
      q_.Gather(Tokens(step_.q, sequence, first_head + i, sequence.first_query, queries), 0,
                queries, queries_[thread] + i * queries * q_.words, rules_.NegatesQueries());
    }
    const Gathered gathered = GatheredBy(job, part, first_head);
    std::fill_n(gathered.running, rows, RunningSoftmax{});
    std::fill_n(gathered.totals, rows * gathered.width, 0);

    const int64_t end = std::min(job.keys.First(part + 1), sequence.keys);
    for (int64_t first = job.keys.First(part); first < end; first += kKeyBlock) {
      Tile tile{first_head, 0, queries, first, std::min(kKeyBlock, end - first)};
      const VisibleTile visible(step_, sequence, tile);
      if (visible.count() == 0) continue;
      auto run_of = [&](const Heads& x) {
        return Tokens(x, sequence, kv_head, sequence.first_key + first + visible.first(),
                      visible.count());
      };
      ScoreKeys({rows, reinterpret_cast<const float*>(queries_[thread]), q_.words, run_of(step_.k),
                 scores_[thread], kScoresStride});
      for (int64_t row = 0; row < rows; row += queries, ++tile.head) {
        WeighScores({queries, visible.count(), scores_[thread] + row * kScoresStride, kScoresStride,
                     Encoding::kF32, weights_[thread] + row * kScoresStride, kScoresStride,
                     visible.sets(), kBlockStrips},
                    rules_.RuleFor(sequence, tile, visible, gathered.From(row)));
      }
      AddValues({rows, reinterpret_cast<const float*>(weights_[thread]), kScoresStride,
                 run_of(step_.v), gathered.totals, gathered.width});
    }
  }

  void Finish(const Job& job, int64_t head) const {
    const Gathered whole = GatheredBy(job, 0, head);
    for (int64_t part = 1; part < job.keys.parts(); ++part) {
      for (int64_t query = 0; query < job.sequence.queries; ++query) {
        rules_.Merge(GatheredBy(job, part, head).From(query), whole.From(query));
      }
    }
    rules_.Store(context_, job.sequence, head, 0, job.sequence.queries, whole);
  }

  Context& context_;
  const AttendStep& step_;
  AttendRules rules_;
  RowFormat q_;
  absl::Span<const Job> jobs_;
  int64_t tasks_ = 0, rows_ = 0;
  Gathered gathered_{};  // For each job, [parts, heads, queries].
  PerThread<Word> queries_{}, weights_{};
  PerThread<float> scores_{};
};

}  // namespace

bool HasFewQueries(const AttendStep& step, const Sequence& sequence) {
  // A group of heads shares the cost of packing.
  const int64_t most = GroupSize(step) == 1 ? kMostRows : kMostRows / 2;
  return sequence.queries > 0 && sequence.queries <= most;
}

absl::Status AttendFewQueries(Context& context, const AttendStep& step) {
  return FewQueries(context, step).Run();
}

}  // namespace ternd::cpu
