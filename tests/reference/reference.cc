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

Array AttendHead(const Array& q, const Array& k, const Array& v, double scale,
                 Sees sees = SeesAll) {
  Array p =
      Multiply(q, k.rows, [&](int64_t key, double* to) { std::copy_n(k[key], k.columns, to); });
  for (int64_t r = 0; r < p.rows; ++r) {
    for (int64_t key = 0; key < k.rows; ++key)
      p[r][key] = sees(r, key) ? scale * p[r][key] : kHidden;
    Softmax(absl::MakeSpan(p[r], p.columns));
  }
  return Multiply(p, v.columns, [&](int64_t channel, double* to) {
    for (int64_t key = 0; key < v.rows; ++key) to[key] = v[key][channel];
  });
}

// Where the tokens of one head of one sequence lie in a tensor of attention.
struct HeadRows {
  HeadRows(const AttentionInputs& in, const std::vector<int64_t>& shape,
           const std::vector<int64_t>& offsets, int64_t sequence, int64_t head)
      : dim(shape.back()) {
    if (!offsets.empty()) {
      count = offsets[sequence + 1] - offsets[sequence];
      first = offsets[sequence] * shape[1] + head;
      step = shape[1];
    } else if (in.layout == AttentionLayout::kBhsd) {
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
int64_t BroadcastOffset(const Shape& shape, const std::array<int64_t, 4>& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    offset = offset * shape[axis] + index[4 - shape.rank() + axis] % shape[axis];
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

}  // namespace

std::vector<double> Linear(const HostTensor& x, const HostWeight& weight) {
  return Project(Array(x), weight).values;
}

std::vector<double> Attention(const AttentionInputs& in) {
  std::vector<int64_t> out_shape = in.q.shape;
  out_shape.back() = in.v.shape.back();
  std::vector<double> out(in.q.values.size() / in.q.shape.back() * out_shape.back());
  const std::vector<int64_t>& offsets = in.sequences.seq_offsets;
  const std::vector<int64_t>& key_offsets =
      in.sequences.key_offsets.empty() ? offsets : in.sequences.key_offsets;
  const std::vector<int64_t>& key_lengths = in.sequences.key_lengths;
  const int64_t sequences = offsets.empty() ? in.q.shape[0] : std::ssize(offsets) - 1;
  const int head_axis = offsets.empty() && in.layout == AttentionLayout::kBshd ? 2 : 1;
  const int64_t heads = in.q.shape[head_axis];
  const double scale = in.scale ? *in.scale : 1 / std::sqrt(in.q.shape.back());
  const std::string flags(in.mask ? in.mask->bytes : absl::Cord());

#pragma omp parallel for schedule(dynamic) if (out.size() > (1 << 16))
  for (int64_t i = 0; i < sequences * heads; ++i) {
    const int64_t sequence = i / heads, head = i % heads;
    const int64_t kv_head = head * in.k.shape[head_axis] / heads;
    const Array q = HeadRows(in, in.q.shape, offsets, sequence, head).Read(in.q);
    const Array k = HeadRows(in, in.k.shape, key_offsets, sequence, kv_head).Read(in.k);
    const Array v = HeadRows(in, in.v.shape, key_offsets, sequence, kv_head).Read(in.v);
    if (q.rows == 0 || k.rows == 0) continue;
    const int64_t keys = key_lengths.empty() ? k.rows : key_lengths[sequence];
    const Array result = AttendHead(q, k, v, scale, [&](int64_t query, int64_t key) {
      if (in.causal == Causal::kTopLeft && key > query) return false;
      if (in.causal == Causal::kBottomRight && keys - key < q.rows - query) return false;
      return key < keys &&
             (!in.mask ||
              flags[BroadcastOffset(in.mask->shape, {sequence, head, query, key})] != 0);
    });
    const HeadRows to(in, out_shape, offsets, sequence, head);
    for (int64_t t = 0; t < q.rows; ++t) std::copy_n(result[t], to.dim, &out[to.Offset(t)]);
  }
  return out;
}

std::vector<double> SingleBlocks(const StackInputs& inputs) {
  Array stream(inputs.h);
  for (const Block& block : inputs.blocks) AddBlock(block, inputs, stream);
  return stream.values;
}

}  // namespace ternd::reference
