#include "kernels/cpu/attend.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/status/status_macros.h"
#include "absl/types/span.h"
#include "kernels/cpu/attend_few.h"
#include "kernels/cpu/attend_rules.h"
#include "kernels/cpu/packed_head.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/weigh.h"
#include "kernels/cpu/split.h"
#include "kernels/cpu/visible_tile.h"
#include "kernels/ops/visibility.h"

namespace ternd::cpu {
namespace {

// A task's queries meet each block of keys a few at a time.
constexpr int64_t kMostQueries = 384;
constexpr int64_t kQueriesAtOnce = kRowMultiple;

// BF16 is too coarse for accurate results from inputs that came with more bits.
Encoding ChooseEncoding(const AttendStep& step) {
  const bool enough = step.q.dtype == DType::kBF16 || step.precision == Precision::kFast;
  return enough && NativeDotProducts().bf16 ? Encoding::kBf16 : Encoding::kF32;
}

// The most queries that a task takes.
int64_t ChoosePart(const AttendStep& step, int threads) {
  int64_t longest = 0;
  for (int64_t i = 0; i < SequenceCount(step); ++i) {
    longest = std::max(longest, SequenceAt(step, i).queries);
  }
  const int64_t jobs = CeilDiv(step.q.batch * step.q.tokens, longest) * step.q.heads;
  return SplitRows(longest, kMostQueries, jobs, threads).part;
}

// A share of the work, for one head.
struct Extent {
  int64_t parts = 0;   // Of the queries.
  int64_t blocks = 0;  // Of the keys.
  int64_t words = 0;   // Of the packed keys and values.
};

// A sequence that has more than a few queries.
struct Job {
  Sequence sequence;
  int64_t keys;  // Those that some query reaches.
  Extent size;
  Extent before;  // The sum over earlier jobs.
};

// Flash attention, on packed keys and values.
class Attention {
 public:
  Attention(Context& context, const AttendStep& step)
      : context_(context),
        step_(step),
        rules_(step),
        encoding_(ChooseEncoding(step)),
        qk_(encoding_, step.q.dim),
        v_(encoding_, step.v.dim),
        part_(ChoosePart(step, context.pool.threads())) {}

  absl::Status Run() {
    const Workspace::Scope scope(context_.workspace);
    ABSL_RETURN_IF_ERROR(ListJobs());
    if (jobs_.empty()) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(rows_, context_.NewScratch<Word>(part_ * std::max(qk_.words, v_.words)));
    ABSL_ASSIGN_OR_RETURN(totals_, context_.NewScratch<float>(part_ * v_.width));
    ABSL_ASSIGN_OR_RETURN(scores_, context_.NewScratch<float>(kQueriesAtOnce * kScoresStride));
    ABSL_ASSIGN_OR_RETURN(weights_, context_.NewScratch<Word>(kQueriesAtOnce * kScoresStride));
    const bool one_part_each = total_.parts == std::ssize(jobs_);
    const bool fills_threads = total_.parts * step_.k.heads >= context_.pool.threads();
    return one_part_each && (GroupSize(step_) == 1 || fills_threads) ? RunWholeHeads() : RunParts();
  }

 private:
  // Some queries on their way through the keys.
  struct Queries {
    KeyRange reach;
    const Word* rows;
    Gathered gathered;
    bool started = false;  // Whether the totals have been written.
  };

  absl::Status ListJobs() {
    ABSL_ASSIGN_OR_RETURN(Job* const jobs, context_.workspace.NewArray<Job>(SequenceCount(step_)));
    size_t count = 0;
    for (int64_t i = 0; i < SequenceCount(step_); ++i) {
      const Sequence sequence = SequenceAt(step_, i);
      if (sequence.queries == 0 || HasFewQueries(step_, sequence)) continue;
      const int64_t keys = KeysInReach(step_.causal, sequence, sequence.queries - 1);
      const Extent size{CeilDiv(sequence.queries, part_), CeilDiv(keys, kKeyBlock),
                        PackedHead::Words(qk_, v_, keys)};
      jobs[count++] = {sequence, keys, size, total_};
      total_ = {total_.parts + size.parts, total_.blocks + size.blocks, total_.words + size.words};
      most_words_ = std::max(most_words_, size.words);
    }
    jobs_ = {jobs, count};
    return absl::OkStatus();
  }

  // Calls task(job, head, index, thread) for each part, or each block, of each head of each job.
  template <class Task>
  void ForEach(int64_t Extent::* unit, int64_t heads, Task task) const {
    context_.pool.ForEach(total_.*unit * heads, [&](int64_t number, int thread) {
      auto first_task = [&](const Job& job) { return job.before.*unit * heads; };
      const Job& job = *std::prev(std::ranges::upper_bound(jobs_, number, {}, first_task));
      const int64_t within = number - first_task(job);
      task(job, within / (job.size.*unit), within % (job.size.*unit), thread);
    });
  }

  PackedHead HeadIn(Word* memory, const Job& job, int64_t kv_head) const {
    auto keys = [&](const Heads& x) {
      return Tokens(x, job.sequence, kv_head, job.sequence.first_key, job.keys);
    };
    return {qk_, v_, keys(step_.k), keys(step_.v), memory};
  }

  // A task has a head of k and v to itself, and packs it into memory that stays in cache.
  absl::Status RunWholeHeads() const {
    const int64_t tasks = std::ssize(jobs_) * step_.k.heads;
    const int64_t slots = std::min<int64_t>(tasks, context_.pool.threads());
    ABSL_ASSIGN_OR_RETURN(Word* const memory,
                          context_.workspace.NewArray<Word>(slots * most_words_));
    context_.pool.ForEach(tasks, [&](int64_t task, int thread) {
      const Job& job = jobs_[task / step_.k.heads];
      const int64_t kv_head = task % step_.k.heads;
      const PackedHead kv =
          HeadIn(memory + most_words_ * (slots == tasks ? task : thread), job, kv_head);
      for (int64_t block = 0; block < job.size.blocks; ++block) {
        kv.Pack(block, HidesKeys(step_), rows_[thread]);
      }
      for (int64_t i = 0; i < GroupSize(step_); ++i) {
        AttendPart(job.sequence, kv_head * GroupSize(step_) + i, 0, kv, thread);
      }
    });
    return absl::OkStatus();
  }

  // Tasks share the heads of k and v, which are all packed first.
  absl::Status RunParts() const {
    const int64_t kv_heads = step_.k.heads;
    ABSL_ASSIGN_OR_RETURN(Word* const memory,
                          context_.workspace.NewArray<Word>(total_.words * kv_heads));
    auto packed = [&](const Job& job, int64_t kv_head) {
      return HeadIn(memory + job.before.words * kv_heads + job.size.words * kv_head, job, kv_head);
    };
    auto pack = [&](const Job& job, int64_t kv_head, int64_t block, int thread) {
      packed(job, kv_head).Pack(block, HidesKeys(step_), rows_[thread]);
    };
    auto attend = [&](const Job& job, int64_t head, int64_t turn, int thread) {
      // Later causal queries take longer, and threads finish together if long tasks go first.
      const int64_t part = HidesKeys(step_) ? job.size.parts - 1 - turn : turn;
      AttendPart(job.sequence, head, part, packed(job, head / GroupSize(step_)), thread);
    };
    ForEach(&Extent::blocks, kv_heads, pack);
    ForEach(&Extent::parts, step_.q.heads, attend);
    return absl::OkStatus();
  }

  void AttendPart(const Sequence& sequence, int64_t head, int64_t part, const PackedHead& kv,
                  int thread) const {
    const Split parts{sequence.queries, part_};
    const Split groups{parts.Count(part), kQueriesAtOnce};
    const int64_t first = parts.First(part);
    qk_.Gather(Tokens(step_.q, sequence, head, sequence.first_query + first, groups.size), 0,
               RoundUp(groups.size, kRowMultiple), rows_[thread], rules_.NegatesQueries());
    std::array<RunningSoftmax, kMostQueries> running{};
    const Gathered gathered{running.data(), totals_[thread], v_.width};
    std::array<Queries, kMostQueries / kQueriesAtOnce> queries;
    for (int64_t i = 0; i < groups.parts(); ++i) {
      const int64_t row = groups.First(i);
      queries[i] = {ReachOfQueries(step_, sequence, first + row, groups.Count(i)),
                    rows_[thread] + row * qk_.words, gathered.From(row)};
    }

    const Split blocks = kv.blocks();
    for (int64_t block = 0; block < blocks.parts(); ++block) {
      for (int64_t i = 0; i < groups.parts(); ++i) {
        const Tile tile{head, first + groups.First(i), groups.Count(i), blocks.First(block),
                        blocks.Count(block)};
        AttendTile(sequence, tile, kv, queries[i], thread);
      }
    }
    rules_.Store(context_, sequence, head, first, groups.size, gathered);
  }

  void AttendTile(const Sequence& sequence, const Tile& tile, const PackedHead& kv,
                  Queries& queries, int thread) const {
    const KeyRange reach = queries.reach;
    if (tile.first_key >= reach.end || tile.first_key + tile.keys <= reach.begin) return;
    const VisibleTile visible(step_, sequence, tile);
    if (visible.count() == 0) return;
    const int64_t block = tile.first_key / kKeyBlock;
    float* const totals = queries.gathered.totals;
    Multiply({.encoding = encoding_,
              .rows = tile.queries,
              .words = SummedWords(step_.q.dim),
              .a = queries.rows,
              .a_stride = qk_.words,
              .strips = kv.Keys(block, visible.first(), visible.count()),
              .c = scores_[thread],
              .c_stride = kScoresStride,
              .wanted_columns = visible.count()});
    WeighScores({tile.queries, visible.count(), scores_[thread], kScoresStride, encoding_,
                 weights_[thread], kScoresStride, visible.sets(), kBlockStrips},
                rules_.RuleFor(sequence, tile, visible, queries.gathered));
    Multiply({.encoding = encoding_,
              .rows = tile.queries,
              .words = SummedWords(visible.count()),
              .a = weights_[thread],
              .a_stride = kScoresStride,
              .strips = kv.Values(block, visible.first()),
              .c = totals,
              .c_stride = v_.width,
              .accumulate = queries.started,
              .wanted_columns = step_.v.dim});
    queries.started = true;
    AddWithheld(tile, visible, kv, weights_[thread], totals);
  }

  int64_t SummedWords(int64_t values) const {
    return encoding_ == Encoding::kF32 ? values : RowFormat(encoding_, values).words;
  }

  // Gives the values that packing withheld to those queries alone that see them.
  void AddWithheld(const Tile& tile, const VisibleTile& visible, const PackedHead& kv,
                   const Word* weights, float* totals) const {
    const Word* const withheld = kv.Withheld(tile.first_key / kKeyBlock);
    const DType dtype = TypeOf(encoding_);
    const int64_t end = CeilDiv(visible.first() + visible.count(), kStripWidth);
    for (int64_t strip = visible.first() / kStripWidth; strip < end; ++strip) {
      for (int64_t query = 0; withheld[strip] != 0 && query < tile.queries; ++query) {
        const auto* const row = reinterpret_cast<const std::byte*>(weights + query * kScoresStride);
        for (Word keys = withheld[strip] & visible.Seen(query, strip); keys != 0;
             keys &= keys - 1) {
          const int64_t key = strip * kStripWidth + std::countr_zero(keys);
          float weight = 0;
          Widen(row + (key - visible.first()) * SizeOf(dtype), dtype, 1, &weight);
          kv.AddValue(tile.first_key + key, weight, totals + query * v_.width);
        }
      }
    }
  }

  Context& context_;
  const AttendStep& step_;
  AttendRules rules_;
  Encoding encoding_;
  RowFormat qk_, v_;
  int64_t part_;
  absl::Span<const Job> jobs_;
  Extent total_;
  int64_t most_words_ = 0;  // Of any job.
  PerThread<Word> rows_{}, weights_{};
  PerThread<float> scores_{}, totals_{};
};

}  // namespace

absl::Status Attend(Context& context, const AttendStep& step) {
  ABSL_RETURN_IF_ERROR(AttendFewQueries(context, step));
  return Attention(context, step).Run();
}

}  // namespace ternd::cpu
