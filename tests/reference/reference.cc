#include "tests/reference/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <string>

#include "absl/functional/function_ref.h"

#ifdef __x86_64__
#define TERND_WIDE_VECTORS [[gnu::target_clones("arch=x86-64-v3", "default")]]
#else
#define TERND_WIDE_VECTORS
#endif

namespace ternd::reference {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

struct Array {
  Array(int64_t rows, int64_t columns) : rows(rows), columns(columns), values(rows * columns) {}

  // The last axis as columns.
  explicit Array(const HostTensor& tensor)
      : rows(std::ssize(tensor.values) / tensor.shape.back()),
        columns(tensor.shape.back()),
        values(tensor.values.begin(), tensor.values.end()) {}

  double* operator[](int64_t row) { return &values[row * columns]; }
  const double* operator[](int64_t row) const { return &values[row * columns]; }

  Array Columns(int64_t first, int64_t count) const {
    Array part(rows, count);
    for (int64_t r = 0; r < rows; ++r) std::copy_n((*this)[r] + first, count, part[r]);
    return part;
  }

  int64_t rows, columns;
  std::vector<double> values;
};

// 4 x 12 sums stay in the registers of AVX2, which makes a real block a matter of seconds.
constexpr int64_t kRowsAtOnce = 4;
constexpr int64_t kPanelWidth = 12;
constexpr int64_t kLanes = 4;
using Doubles [[gnu::vector_size(kLanes * sizeof(double))]] = double;

// Columns `first` onwards of `out` become x times `panel`.
TERND_WIDE_VECTORS void MultiplyPanel(const Array& x, const Array& panel, int64_t first,
                                      Array& out) {
  for (int64_t row = 0; row < x.rows; row += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, x.rows - row);
    Doubles sums[kRowsAtOnce][kPanelWidth / kLanes] = {};
    for (int64_t k = 0; k < x.columns; ++k) {
      for (int64_t c = 0; c < kPanelWidth / kLanes; ++c) {
        Doubles weights;
        std::memcpy(&weights, panel[k] + c * kLanes, sizeof(weights));
        for (int64_t r = 0; r < kRowsAtOnce; ++r) {
          sums[r][c] += x[row + std::min(r, count - 1)][k] * weights;
        }
      }
    }
    const int64_t columns = std::min(kPanelWidth, out.columns - first);
    for (int64_t r = 0; r < count; ++r) {
      std::memcpy(out[row + r] + first, sums[r], columns * sizeof(double));
    }
  }
}

// x W^T, where `read_row` writes one of the `outputs` rows of W.
Array Multiply(const Array& x, int64_t outputs,
               absl::FunctionRef<void(int64_t row, double* to)> read_row) {
  Array out(x.rows, outputs);
  // Threads cost more than they save on a small product, above all on a busy machine.
#pragma omp parallel if (x.columns * outputs > (1 << 21))
  {
    Array rows(kPanelWidth, x.columns);
    Array panel(x.columns, kPanelWidth);
#pragma omp for schedule(dynamic)
    for (int64_t first = 0; first < outputs; first += kPanelWidth) {
      for (int64_t c = 0; c < std::min(kPanelWidth, outputs - first); ++c) {
        read_row(first + c, rows[c]);
      }
      for (int64_t k = 0; k < x.columns; ++k) {
        for (int64_t c = 0; c < kPanelWidth; ++c) panel[k][c] = rows[c][k];
      }
      MultiplyPanel(x, panel, first, out);
    }
  }
  return out;
}

Array Project(const Array& x, const HostWeight& weight) {
  const int64_t groups = x.columns / TernaryBlock::kWeights;
  return Multiply(x, weight.type().rows(), [&](int64_t row, double* to) {
    for (const TernaryBlock& block : weight.blocks().subspan(row * groups, groups)) {
      const double scale = FromF16Bits(block.scale_f16);
      for (int j = 0; j < TernaryBlock::kWeights; ++j) *to++ = block.Sign(j) * scale;
    }
  });
}

using Sees = absl::FunctionRef<bool(int64_t query, int64_t key)>;

bool SeesAll(int64_t /*query*/, int64_t /*key*/) { return true; }

// A row of nothing but minus infinity becomes zeros.
void Softmax(absl::Span<double> row) {
  const double largest = std::ranges::max(row);
  if (largest == kHidden) {
    std::ranges::fill(row, 0);
    return;
  }
  for (double& score : row) score = std::exp(score - largest);
  const double sum = std::reduce(row.begin(), row.end());
  for (double& score : row) score /= sum;
}

Array Scores(const Array& q, const Array& k) {
  return Multiply(q, k.rows, [&](int64_t key, double* to) { std::copy_n(k[key], k.columns, to); });
}

Array SumValues(const Array& weights, const Array& v) {
  return Multiply(weights, v.columns, [&](int64_t channel, double* to) {
    for (int64_t key = 0; key < v.rows; ++key) to[key] = v[key][channel];
  });
}

Array AttendHead(const Array& q, const Array& k, const Array& v, double scale,
                 Sees sees = SeesAll) {
  Array p = Scores(q, k);
  for (int64_t r = 0; r < p.rows; ++r) {
    for (int64_t key = 0; key < k.rows; ++key)
      p[r][key] = sees(r, key) ? scale * p[r][key] : kHidden;
    Softmax(absl::MakeSpan(p[r], p.columns));
  }
  return SumValues(p, v);
}

// Where the tokens of one head of one sequence lie in a tensor of attention.
struct HeadRows {
  HeadRows(AttentionLayout layout, const std::vector<int64_t>& shape,
           const std::vector<int64_t>& offsets, int64_t sequence, int64_t head)
      : dim(shape.back()) {
    if (!offsets.empty()) {
      count = offsets[sequence + 1] - offsets[sequence];
      first = offsets[sequence] * shape[1] + head;
      step = shape[1];
    } else if (layout == AttentionLayout::kBhsd) {
      count = shape[2];
      first = (sequence * shape[1] + head) * count;
    } else {
      count = shape[1];
      first = sequence * count * shape[2] + head;
      step = shape[2];
    }
  }

  int64_t Offset(int64_t token) const { return (first + token * step) * dim; }

  Array Read(const HostTensor& tensor) const {
    Array head(count, dim);
    for (int64_t t = 0; t < count; ++t) std::copy_n(&tensor.values[Offset(t)], dim, head[t]);
    return head;
  }

  int64_t dim, count, first, step = 1;
};

// The element of a broadcast tensor that stands at `index`.
int64_t BroadcastOffset(absl::Span<const int64_t> shape, const std::array<int64_t, 4>& index) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    offset = offset * shape[axis] + index[index.size() - shape.size() + axis] % shape[axis];
  }
  return offset;
}

double MeanSquare(const double* x, int64_t size) {
  return std::inner_product(x, x + size, x, 0.0) / static_cast<double>(size);
}

Array NormModulate(Array x, const StackInputs& in) {
  for (int64_t t = 0; t < x.rows; ++t) {
    const double mean = std::reduce(x[t], x[t] + x.columns) / static_cast<double>(x.columns);
    for (int64_t c = 0; c < x.columns; ++c) x[t][c] -= mean;
    const double deviation = std::sqrt(MeanSquare(x[t], x.columns) + in.eps);
    for (int64_t c = 0; c < x.columns; ++c) {
      x[t][c] = x[t][c] / deviation * (1.0 + in.scale.values[c]) + in.shift.values[c];
    }
  }
  return x;
}

Array NormRope(Array head, const HostTensor& norm, const StackInputs& in) {
  const int64_t pairs = head.columns / 2;
  for (int64_t t = 0; t < head.rows; ++t) {
    const double rms = std::sqrt(MeanSquare(head[t], head.columns) + in.eps);
    for (int64_t p = 0; p < pairs; ++p) {
      const double a = head[t][2 * p] * norm.values[2 * p] / rms;
      const double b = head[t][2 * p + 1] * norm.values[2 * p + 1] / rms;
      const double cos = in.cos.values[t * pairs + p];
      const double sin = in.sin.values[t * pairs + p];
      head[t][2 * p] = a * cos - b * sin;
      head[t][2 * p + 1] = a * sin + b * cos;
    }
  }
  return head;
}

void AddBlock(const Block& block, const StackInputs& in, Array& stream) {
  const int64_t tokens = stream.rows;
  const int64_t width = stream.columns;
  const int64_t dim = width / in.num_heads;
  const int64_t mlp_width = block.out->type().columns() - width;
  const Array p = Project(NormModulate(stream, in), *block.proj);

  Array joined(tokens, width + mlp_width);
#pragma omp parallel for schedule(dynamic) if (tokens > 256)
  for (int64_t first = 0; first < width; first += dim) {
    const Array head = AttendHead(NormRope(p.Columns(first, dim), block.norm_q, in),
                                  NormRope(p.Columns(width + first, dim), block.norm_k, in),
                                  p.Columns(2 * width + first, dim), 1 / std::sqrt(dim));
    for (int64_t t = 0; t < tokens; ++t) std::copy_n(head[t], dim, joined[t] + first);
  }
  for (int64_t t = 0; t < tokens; ++t) {
    const double* gate = p[t] + 3 * width;
    const double* value = gate + mlp_width;
    for (int64_t c = 0; c < mlp_width; ++c) {
      joined[t][width + c] = gate[c] / (1 + std::exp(-gate[c])) * value[c];
    }
  }

  const Array update = Project(joined, *block.out);
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t c = 0; c < width; ++c) stream[t][c] += in.gate.values[c] * update[t][c];
  }
}

struct Head {
  int64_t sequence, index;
  Array q, k, v;
};

// The result of `attend` on each head of each sequence, but zeros for those without keys.
template <class Inputs>
std::vector<double> AttendEachHead(const Inputs& in, AttentionLayout layout,
                                   const std::vector<int64_t>& offsets,
                                   const std::vector<int64_t>& key_offsets,
                                   absl::FunctionRef<Array(const Head&)> attend) {
  std::vector<int64_t> out_shape = in.q.shape;
  out_shape.back() = in.v.shape.back();
  std::vector<double> out(in.q.values.size() / in.q.shape.back() * out_shape.back());
  const int64_t sequences = offsets.empty() ? in.q.shape[0] : std::ssize(offsets) - 1;
  const int head_axis = offsets.empty() && layout == AttentionLayout::kBshd ? 2 : 1;
  const int64_t heads = in.q.shape[head_axis];

#pragma omp parallel for schedule(dynamic) if (out.size() > (1 << 16))
  for (int64_t i = 0; i < sequences * heads; ++i) {
    const int64_t sequence = i / heads, index = i % heads;
    const int64_t kv_head = index * in.k.shape[head_axis] / heads;
    const Head head{sequence, index,
                    HeadRows(layout, in.q.shape, offsets, sequence, index).Read(in.q),
                    HeadRows(layout, in.k.shape, key_offsets, sequence, kv_head).Read(in.k),
                    HeadRows(layout, in.v.shape, key_offsets, sequence, kv_head).Read(in.v)};
    if (head.q.rows == 0 || head.k.rows == 0) continue;
    const Array result = attend(head);
    const HeadRows to(layout, out_shape, offsets, sequence, index);
    for (int64_t t = 0; t < to.count; ++t) std::copy_n(result[t], to.dim, &out[to.Offset(t)]);
  }
  return out;
}

}  // namespace

std::vector<double> Linear(const HostTensor& x, const HostWeight& weight) {
  return Project(Array(x), weight).values;
}

std::vector<double> Attention(const AttentionInputs& in) {
  const SequenceBounds& bounds = in.sequences;
  const double scale = in.scale ? *in.scale : 1 / std::sqrt(in.q.shape.back());
  const std::string flags(in.mask ? in.mask->bytes : absl::Cord());
  auto attend = [&](const Head& head) {
    const int64_t keys =
        bounds.key_lengths.empty() ? head.k.rows : bounds.key_lengths[head.sequence];
    return AttendHead(head.q, head.k, head.v, scale, [&](int64_t query, int64_t key) {
      if (key >= keys || (in.causal == Causal::kTopLeft && key > query)) return false;
      if (in.causal == Causal::kBottomRight && keys - key < head.q.rows - query) return false;
      return !in.mask || flags[BroadcastOffset(in.mask->shape.sizes(),
                                               {head.sequence, head.index, query, key})] != 0;
    });
  };
  return AttendEachHead(in, in.layout, bounds.seq_offsets,
                        bounds.key_offsets.empty() ? bounds.seq_offsets : bounds.key_offsets,
                        attend);
}

bool HstuSees(const HstuMask& mask, int64_t length, int64_t targets, int64_t i, int64_t j) {
  const auto [causal, context, window, tail] = mask;
  const int64_t shift = std::max<int64_t>(context - 1, 0);
  const int64_t last = length - targets - shift;
  const int64_t row = std::clamp<int64_t>(i - shift, 0, last);
  const int64_t column = std::clamp<int64_t>(j - shift, 0, last);
  const int64_t distance = causal ? row - column : std::abs(row - column);
  const bool in_order = i == j || distance > 0;
  const bool in_window = window == 0 || distance <= window || (tail > 0 && row >= last - tail);
  return (in_order && in_window) || (context > 0 && row == 0 && column < last);
}

std::vector<double> HstuAttention(const HstuInputs& in) {
  std::vector<int64_t> offsets = in.seq_offsets;
  for (int64_t i = 1; in.q.shape[0] != in.k.shape[0] && i < std::ssize(offsets); ++i) {
    offsets[i] = i * in.q.shape[0] / (std::ssize(offsets) - 1);
  }
  const double alpha = in.alpha ? *in.alpha : 1 / std::sqrt(in.q.shape.back());
  const std::vector<double> scales =
      in.attn_scale
          ? std::vector<double>(in.attn_scale->values.begin(), in.attn_scale->values.end())
          : std::vector{1 / static_cast<double>(in.max_seq_len)};
  return AttendEachHead(in, AttentionLayout::kBshd, offsets, in.seq_offsets, [&](const Head& head) {
    const int64_t length = head.k.rows;
    const int64_t targets = in.num_targets.empty() ? 0 : in.num_targets[head.sequence];
    const int64_t first = offsets.empty() ? head.sequence * head.q.rows : offsets[head.sequence];
    Array p = Scores(head.q, head.k);
    for (int64_t r = 0; r < p.rows; ++r) {
      const double scale = scales[(first + r) % scales.size()];
      for (int64_t j = 0; j < length; ++j) {
        double x = alpha * p[r][j];
        if (in.bias) {
          x += in.bias->values[BroadcastOffset(in.bias->shape, {head.sequence, head.index, r, j})];
        }
        const bool seen = HstuSees(in.mask, length, targets, length - p.rows + r, j);
        p[r][j] = seen ? scale * x / (1 + std::exp(-x)) : 0;
      }
    }
    return SumValues(p, head.v);
  });
}

std::vector<double> SingleBlocks(const StackInputs& inputs) {
  Array stream(inputs.h);
  for (const Block& block : inputs.blocks) AddBlock(block, inputs, stream);
  return stream.values;
}

}  // namespace ternd::reference
