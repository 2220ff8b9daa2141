#include "kernels/cpu/attend_rules.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>

#include "kernels/cpu/simd/prefetcher.h"
#include "kernels/cpu/simd/rows.h"

namespace ternd::cpu {
namespace {

// From a query's totals to its result. Nothing if it saw no key, and so may have no totals.
std::optional<float> OutScale(const AttendStep& step, const Sequence& sequence, int64_t query,
                              const RunningSoftmax& softmax) {
  const Hstu& hstu = step.hstu;
  if (!hstu.enabled) return softmax.sum == 0 ? std::nullopt : std::optional(1 / softmax.sum);
  if (hstu.query_scales == nullptr) return hstu.out_scale;
  const int64_t token = sequence.batch_entry * step.q.tokens + sequence.first_query + query;
  return hstu.query_scales[token * hstu.query_scale_stride];
}

}  // namespace

AttendRules::AttendRules(const AttendStep& step)
    : step_(step),
      factor_(std::min(std::abs(step.scale) * std::numbers::log2e_v<float>,
                       std::numeric_limits<float>::max())) {}

WeightRule AttendRules::RuleFor(const Sequence& sequence, const Tile& tile,
                                const VisibleTile& visible, const Gathered& gathered) const {
  if (!step_.hstu.enabled) {
    return SoftmaxRule{factor_, gathered.running, gathered.totals, gathered.width};
  }
  ScoresView<float> bias = step_.hstu.bias;
  if (bias.data != nullptr) {
    bias.data =
        bias.At(sequence.index, tile.head, tile.first_query, tile.first_key + visible.first());
  }
  return SiluRule{step_.scale, bias};
}

void AttendRules::Merge(const Gathered& from, const Gathered& to) const {
  const RunningSoftmax a = *from.running, b = *to.running;
  const float largest = b.sum == 0 || (a.sum != 0 && a.largest > b.largest) ? a.largest : b.largest;
  // A sum is zero in HSTU, whose totals simply add, and where the totals are zero too.
  auto shrink = [&](const RunningSoftmax& x) {
    return x.sum == 0 ? 1 : std::exp2((x.largest - largest) * factor_);
  };
  const float of_a = shrink(a), of_b = shrink(b);
  *to.running = {largest, a.sum * of_a + b.sum * of_b};
  for (int64_t i = 0; i < to.width; ++i) to.totals[i] = from.totals[i] * of_a + to.totals[i] * of_b;
}

void AttendRules::Store(Context& context, const Sequence& sequence, int64_t head, int64_t first,
                        int64_t count, const Gathered& gathered) const {
  const Matrix out = Tokens(step_.out, sequence, head, sequence.first_query + first, count);
  for (int64_t row = 0; row < count; ++row) {
    if (row + kRowsAhead < count) {
      PrefetchRow(out.At(row + kRowsAhead), out.columns * SizeOf(out.dtype));
    }
    const Gathered own = gathered.From(row);
    if (const std::optional<float> scale = OutScale(step_, sequence, first + row, *own.running)) {
      Scale(own.totals, out.columns, *scale);
    } else {
      std::fill_n(own.totals, out.columns, 0);
    }
    context.Store(own.totals, out.columns, out.dtype, out.At(row));
  }
}

}  // namespace ternd::cpu
