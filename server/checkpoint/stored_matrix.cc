#include "server/checkpoint/stored_matrix.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/formats/gguf_blocks.h"
#include "kernels/formats/half.h"

namespace ternd::checkpoint {
namespace {

constexpr int64_t kGroup = TernaryBlock::kWeights;

// What is read at once stays in the L2 cache until it is converted.
constexpr int64_t kPieceBytes = 256 << 10;

absl::Status CheckPack(StoredMatrix& pack) {
  const StoredTensor& values = *pack.values;
  for (const StoredTensor* tensor : {pack.scales, pack.biases}) {
    ABSL_RETURN_IF_ERROR(tensor->FloatType().status());
    const Shape& shape = tensor->shape;
    if (shape.rank() != 2 || shape[0] != pack.rows || shape != pack.scales->shape) {
      return tensor->Error(
          absl::StrFormat("has shape %v; it must be [%d, inputs / 128]", shape, pack.rows));
    }
  }
  const int64_t groups = pack.scales->shape[1];
  if (values.type != "U32" || (values.shape[1] != 4 * groups && values.shape[1] != 8 * groups)) {
    return values.Error(absl::StrFormat(
        "has type %s and shape %v; for scales %v it must be U32, with 1 or 2 bits for each of a "
        "scale's 128 weights",
        Printable(values.type), values.shape, pack.scales->shape));
  }
  pack.columns = groups * kGroup;
  return absl::OkStatus();
}

// Converts some rows of a matrix at a time.
class Converter {
 public:
  explicit Converter(const StoredMatrix& matrix) : matrix_(matrix) {}

  absl::Status ToTernary(int64_t first, int64_t rows, TernaryBlock* to) {
    const int64_t blocks = rows * matrix_.columns / kGroup;
    first_ = first;
    ABSL_RETURN_IF_ERROR(Fetch(*matrix_.values, rows, values_));
    ABSL_RETURN_IF_ERROR(matrix_.scales != nullptr ? FromPack(rows, to) : FromFormat(to));
    const TernaryBlock* bad =
        std::find_if_not(to, to + blocks, std::mem_fn(&TernaryBlock::HasFiniteScale));
    if (bad == to + blocks) return absl::OkStatus();
    return Refuse(bad - to, "its scale is not finite in F16");
  }

  absl::Status ToDense(int64_t first, int64_t rows, uint8_t* to, int64_t stride) {
    first_ = first;
    ABSL_RETURN_IF_ERROR(Fetch(*matrix_.values, rows, values_));
    const int64_t row_bytes = std::ssize(values_) / rows;
    for (int64_t r = 0; r < rows; ++r) {
      std::memcpy(to + r * stride, &values_[r * row_bytes], row_bytes);
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Fetch(const StoredTensor& tensor, int64_t rows, std::vector<uint8_t>& to) const {
    const int64_t row_bytes = tensor.bytes / matrix_.rows;
    to.resize(rows * row_bytes);
    return tensor.file->Read(tensor.offset + first_ * row_bytes, absl::MakeSpan(to));
  }

  absl::Status FromFormat(TernaryBlock* to) const {
    const FormatTraits& traits = TraitsOf(*matrix_.values->format);
    for (int64_t run = 0; run * traits.run_bytes < std::ssize(values_); ++run) {
      const int64_t block = run * (traits.run_weights / kGroup);
      if (!traits.to_ternary(&values_[run * traits.run_bytes], to + block)) {
        return Refuse(block, "its weights are not all -d, 0 or +d for one d");
      }
    }
    return absl::OkStatus();
  }

  // A weight is code * scale + bias, and the codes are those of pq2_0 or q1_0.
  absl::Status FromPack(int64_t rows, TernaryBlock* to) {
    ABSL_RETURN_IF_ERROR(Fetch(*matrix_.scales, rows, scales_));
    ABSL_RETURN_IF_ERROR(Fetch(*matrix_.biases, rows, biases_));
    const DType scale_type = *matrix_.scales->FloatType();
    const DType bias_type = *matrix_.biases->FloatType();
    const int64_t blocks = rows * matrix_.columns / kGroup;
    const int64_t code_bytes = std::ssize(values_) / blocks;
    const bool binary = code_bytes == sizeof(Q1Block::bits);
    const FormatTraits& traits = TraitsOf(binary ? WeightFormat::kQ1_0 : WeightFormat::kPq2_0);
    for (int64_t i = 0; i < blocks; ++i) {
      const float d = LoadFloat(scale_type, scales_.data(), i) * (binary ? 0.5F : 1);
      if (LoadFloat(bias_type, biases_.data(), i) != -d) {
        return Refuse(
            i, binary ? "its bias is not minus half its scale" : "its bias is not minus its scale");
      }
      Pq2Block run{ToF16(d)};
      std::memcpy(run.codes, &values_[i * code_bytes], code_bytes);
      if (!traits.to_ternary(reinterpret_cast<const uint8_t*>(&run), to + i)) {
        return Refuse(i, "it has the code 3");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Refuse(int64_t block, std::string_view reason) const {
    const int64_t groups = matrix_.columns / kGroup;
    return matrix_.values->Error(absl::StrFormat("is not ternary in row %d, group %d: %s",
                                                 first_ + block / groups, block % groups, reason));
  }

  const StoredMatrix& matrix_;
  int64_t first_ = 0;
  std::vector<uint8_t> values_, scales_, biases_;
};

}  // namespace

absl::StatusOr<StoredMatrix> StoredMatrix::Find(const Checkpoint& checkpoint,
                                                const std::string& module) {
  auto missing = [&](std::string_view suffix) {
    return checkpoint.Error(absl::StrCat("it has no tensor ", module, suffix));
  };
  StoredMatrix matrix{checkpoint.Find(module + ".weight"), checkpoint.Find(module + ".scales"),
                      checkpoint.Find(module + ".biases")};
  if (matrix.values == nullptr) matrix.values = checkpoint.Find(module);  // As oxibonsai names it.
  if (matrix.values == nullptr) return missing(".weight");
  if (const StoredTensor* bias = checkpoint.Find(module + ".bias")) {
    return bias->Error("has no place in FLUX.2, whose layers have no biases");
  }
  const StoredTensor& values = *matrix.values;
  if (values.shape.rank() != 2 || values.shape.elements() == 0) {
    return values.Error(
        absl::StrFormat("has shape %v; it must be [outputs, inputs], and not empty", values.shape));
  }
  matrix.rows = values.shape[0];
  matrix.columns = values.shape[1];

  if (matrix.scales != nullptr || values.type == "U32") {
    if (matrix.scales == nullptr) return missing(".scales");
    if (matrix.biases == nullptr) return missing(".biases");
    ABSL_RETURN_IF_ERROR(CheckPack(matrix));
    return matrix;
  }
  if (!values.format) {
    return values.Error(absl::StrCat("has type ", Printable(values.type),
                                     ", which is neither ternary, binary, F32, F16 nor BF16"));
  }
  const FormatTraits& traits = TraitsOf(*values.format);
  if (!traits.dtype && matrix.columns % traits.run_weights != 0) {
    return values.Error(absl::StrFormat("has shape %v; in %s its inputs must be a multiple of %d",
                                        values.shape, values.type, traits.run_weights));
  }
  return matrix;
}

absl::StatusOr<HostWeight> WeightPlan::Read() const {
  std::vector<uint8_t> bytes;
  bytes.reserve(type.bytes());
  for (const auto& [matrix, first, count] : parts) {
    Converter converter(matrix);
    const int64_t piece = CeilDiv(kPieceBytes, matrix.values->bytes / matrix.rows);
    for (int64_t done = 0; done < count; done += piece) {
      const int64_t rows = std::min(piece, count - done);
      const size_t start = bytes.size();
      bytes.resize(start + rows * type.row_bytes());
      ABSL_RETURN_IF_ERROR(
          type.is_ternary()
              ? converter.ToTernary(first + done, rows,
                                    reinterpret_cast<TernaryBlock*>(&bytes[start]))
              : converter.ToDense(first + done, rows, &bytes[start], type.row_bytes()));
    }
  }
  bytes.resize(type.bytes());
  absl::StatusOr<HostWeight> weight = HostWeight::Make(type, std::move(bytes));
  if (weight.ok()) return weight;
  return parts.front().matrix.values->Error(
      absl::StrCat("is unsound: ", weight.status().message()));
}

}  // namespace ternd::checkpoint
