#include "kernels/cpu/cpu_device.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/ops/attention.h"

namespace ternd {
namespace {

absl::StatusOr<Buffer> AllocateHost(int64_t bytes) {
  void* data = std::aligned_alloc(kBufferAlignment, RoundUp(bytes, kBufferAlignment));
  if (data == nullptr) return absl::ResourceExhaustedError("the host is out of memory");
  return Buffer(static_cast<std::byte*>(data), [](std::byte* memory) { std::free(memory); });
}

float Load(const std::byte* data, DType dtype, int64_t i) {
  if (dtype == DType::kF32) return reinterpret_cast<const float*>(data)[i];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[i];
  if (dtype == DType::kF16) return std::bit_cast<_Float16>(bits);
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

[[gnu::target_clones("avx2", "default")]] float Dot(const float* a, const float* b, int64_t size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(32)
  for (int64_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

float* Row(const Matrix& matrix, int64_t row) { return reinterpret_cast<float*>(matrix.At(row)); }

struct CpuWeight : ResidentWeight {
  CpuWeight(std::shared_ptr<const HostWeight> weight, Precision precision)
      : ResidentWeight(weight->type().rows(), weight->type().columns(), precision),
        host(std::move(weight)) {}
  std::shared_ptr<const HostWeight> host;
};

// Every step in F32, on one thread.
class CpuBackend : public Backend {
 public:
  Workspace& workspace() override { return workspace_; }
  DType activation_dtype() const override { return DType::kF32; }

  absl::Status Upload(const absl::Cord& bytes, Tensor& tensor) override {
    ABSL_ASSIGN_OR_RETURN(tensor.data, workspace_.Allocate(tensor.bytes()));
    std::ranges::copy(std::string(bytes), reinterpret_cast<char*>(tensor.data));
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Cord> Download(const Tensor& tensor) override {
    ABSL_RETURN_IF_ERROR(Wait());
    return absl::Cord(std::string_view(reinterpret_cast<char*>(tensor.data), tensor.bytes()));
  }

  absl::Status Wait() override {
    return std::exchange(overflow_, false) ? F16Overflow() : absl::OkStatus();
  }

  absl::Status Convert(const Matrix& from, const Matrix& to) override {
    for (int64_t r = 0; r < from.rows; ++r) {
      for (int64_t c = 0; c < from.columns; ++c) {
        Store(Load(from.At(r), from.dtype, c), to.At(r), to.dtype, c);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Operand> Prepare(const Matrix& x, Precision precision) override {
    ABSL_ASSIGN_OR_RETURN(const Matrix out, workspace_.NewMatrix(DType::kF32, x.rows, x.columns));
    ABSL_RETURN_IF_ERROR(Convert(x, out));
    return Operand{x.rows, x.columns, precision, out};
  }

  absl::StatusOr<Operand> NormModulate(const NormModulateStep& step, Precision precision) override {
    ABSL_ASSIGN_OR_RETURN(const Operand out, Prepare(step.stream, precision));
    for (int64_t t = 0; t < out.tokens; ++t) {
      float* x = Row(out.values, t);
      double mean = 0;
      for (int64_t c = 0; c < out.columns; ++c) mean += x[c] / static_cast<double>(out.columns);
      for (int64_t c = 0; c < out.columns; ++c) x[c] -= mean;
      const float size = std::sqrt(Dot(x, x, out.columns) / out.columns + step.eps);
      for (int64_t c = 0; c < out.columns; ++c) {
        x[c] = x[c] / size * (1 + step.scale[c]) + step.shift[c];
      }
    }
    return out;
  }

  absl::Status Project(const Operand& x, const ResidentWeight& weight,
                       const Epilogue& epilogue) override {
    const Workspace::Scope scope(workspace_);
    ABSL_ASSIGN_OR_RETURN(const Matrix p,
                          workspace_.NewMatrix(DType::kF32, x.tokens, weight.rows()));
    ABSL_ASSIGN_OR_RETURN(float* const row, workspace_.NewArray<float>(x.columns));
    const TernaryBlock* block = static_cast<const CpuWeight&>(weight).host->blocks().data();
    for (int64_t r = 0; r < weight.rows(); ++r) {
      for (int64_t first = 0; first < x.columns; first += 128, ++block) {
        const float scale = std::bit_cast<_Float16>(block->scale_f16);
        for (int j = 0; j < 128; ++j) row[first + j] = scale * block->Sign(j);
      }
      for (int64_t t = 0; t < x.tokens; ++t) Row(p, t)[r] = Dot(Row(x.values, t), row, x.columns);
    }
    return std::visit([&](const auto& kind) { return Finish(p, kind); }, epilogue);
  }

  absl::Status Attend(const AttendStep& step) override {
    const Workspace::Scope scope(workspace_);
    const int64_t dim = step.q.dim;
    const int64_t keys = step.k.tokens;
    ABSL_ASSIGN_OR_RETURN(const Matrix k, workspace_.NewMatrix(DType::kF32, keys, dim));
    ABSL_ASSIGN_OR_RETURN(const Matrix v, workspace_.NewMatrix(DType::kF32, dim, keys));
    ABSL_ASSIGN_OR_RETURN(float* const q, workspace_.NewArray<float>(dim));
    ABSL_ASSIGN_OR_RETURN(float* const p, workspace_.NewArray<float>(keys));
    for (int64_t i = 0; i < step.q.batch * step.q.heads; ++i) {
      auto at = [&](const Heads& x, int64_t t) { return x.At(i / x.heads, i % x.heads, t); };
      for (int64_t t = 0; t < keys; ++t) {
        for (int64_t c = 0; c < dim; ++c) {
          Row(k, t)[c] = Load(at(step.k, t), step.k.dtype, c);
          Row(v, c)[t] = Load(at(step.v, t), step.v.dtype, c);
        }
      }
      for (int64_t t = 0; t < step.q.tokens; ++t) {
        for (int64_t c = 0; c < dim; ++c) q[c] = Load(at(step.q, t), step.q.dtype, c);
        for (int64_t j = 0; j < keys; ++j) p[j] = step.scale * Dot(q, Row(k, j), dim);
        const float largest = *std::max_element(p, p + keys);
        float sum = 0;
        for (int64_t j = 0; j < keys; ++j) sum += p[j] = std::exp(p[j] - largest);
        for (int64_t c = 0; c < dim; ++c) {
          Store(Dot(p, Row(v, c), keys) / sum, at(step.out, t), step.out.dtype, c);
        }
      }
    }
    return absl::OkStatus();
  }

 private:
  void Store(float value, std::byte* data, DType dtype, int64_t i) {
    if (dtype == DType::kF32) {
      reinterpret_cast<float*>(data)[i] = value;
    } else if (dtype == DType::kF16) {
      overflow_ |= std::isfinite(value) && std::abs(value) >= 65520;
      reinterpret_cast<_Float16*>(data)[i] = static_cast<_Float16>(value);
    } else {
      const auto bits = std::bit_cast<uint32_t>(value);
      reinterpret_cast<uint16_t*>(data)[i] =
          std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    }
  }

  absl::Status Finish(const Matrix& p, const StoreEpilogue& store) { return Convert(p, store.out); }

  static absl::Status Finish(const Matrix& p, const GatedResidualEpilogue& add) {
    for (int64_t t = 0; t < p.rows; ++t) {
      for (int64_t c = 0; c < p.columns; ++c) Row(add.stream, t)[c] += add.gate[c] * Row(p, t)[c];
    }
    return absl::OkStatus();
  }

  absl::Status Finish(const Matrix& p, const QkvMlpEpilogue& split) {
    const int64_t width = split.qkv.columns / 3;
    const int dim = split.qk.head_dim;
    for (int64_t t = 0; t < p.rows; ++t) {
      for (int64_t first = 0; first < 2 * width; first += dim) {
        float* x = Row(p, t) + first;
        const float* norm = first < width ? split.qk.norm_q : split.qk.norm_k;
        const float rms = std::sqrt(Dot(x, x, dim) / dim + split.qk.eps);
        for (int c = 0; c < dim; c += 2) {
          const float a = x[c] * norm[c] / rms, b = x[c + 1] * norm[c + 1] / rms;
          const float cos = split.qk.cos[(t * dim + c) / 2], sin = split.qk.sin[(t * dim + c) / 2];
          x[c] = a * cos - b * sin;
          x[c + 1] = a * sin + b * cos;
        }
      }
      const float* gate = Row(p, t) + 3 * width;
      for (int64_t c = 0; c < split.mlp.columns; ++c) {
        Row(split.mlp, t)[c] = gate[c] / (1 + std::exp(-gate[c])) * gate[split.mlp.columns + c];
      }
    }
    return Convert(p.Columns(0, 3 * width), split.qkv);
  }

  Workspace workspace_{AllocateHost};
  bool overflow_ = false;
};

class CpuDevice : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<int64_t> FreeMemory() const override {
    return sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  }
  absl::StatusOr<std::unique_ptr<Backend>> NewBackend() override {
    return std::make_unique<CpuBackend>();
  }
  Precision WeightPrecision(Precision, int64_t) const override { return Precision::kAccurate; }
  int64_t WeightBytes(const HostWeight&, Precision) const override { return 0; }
  absl::StatusOr<std::unique_ptr<ResidentWeight>> LoadWeight(
      std::shared_ptr<const HostWeight> weight, Precision precision) override {
    return std::make_unique<CpuWeight>(std::move(weight), precision);
  }

 private:
  DeviceInfo info_{"cpu", "CPU", sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                   AttentionOp::kMaxHeadDim};
};

}  // namespace

std::unique_ptr<Device> OpenCpuDevice(int /*threads*/) { return std::make_unique<CpuDevice>(); }

}  // namespace ternd
