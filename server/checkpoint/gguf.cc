// ReadGguf().
#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/formats/half.h"
#include "server/checkpoint/checkpoint.h"

namespace ternd::checkpoint {
namespace {

using enum WeightFormat;

constexpr std::pair<uint32_t, WeightFormat> kTensorTypes[] = {
    {0, kF32},    {1, kF16},   {30, kBf16},   {34, kTq1_0},
    {35, kTq2_0}, {41, kQ1_0}, {142, kPq2_0}, {143, kPtq1_0}};

// Three projects gave this number to a layout of their own.
constexpr uint32_t kSharedType = 42;
constexpr WeightFormat kSharedLayouts[] = {kQ2_0, kPq2_0, kTq2_0_g128};

// The types of the values of keys, and their sizes. Those of strings and arrays vary.
constexpr uint32_t kU32 = 4, kI32 = 5, kFloat = 6, kString = 8, kArray = 9;
constexpr uint64_t kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

// Takes fields from the front of a header. After its first failure it gives only zeros.
class Cursor {
 public:
  explicit Cursor(std::string_view header) : size_(std::ssize(header)), rest_(header) {}

  bool ok() const { return ok_; }
  int64_t position() const { return size_ - std::ssize(rest_); }

  std::string_view Take(uint64_t count, uint64_t size = 1) {
    ok_ = ok_ && count <= rest_.size() / size;
    const std::string_view taken = rest_.substr(0, ok_ ? count * size : 0);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <class T>
  T Number() {
    const auto* const bytes = reinterpret_cast<const uint8_t*>(Take(sizeof(T)).data());
    return ok_ ? LoadUnaligned<T>(bytes) : 0;
  }

  std::string_view String() { return Take(Number<uint64_t>()); }

  void SkipValue(uint32_t type) {
    // Arrays may nest. Each entry is a type, and how many values of it are still to come.
    std::vector<std::pair<uint32_t, uint64_t>> pending = {{type, 1}};
    while (ok_ && !pending.empty()) {
      auto& [kind, count] = pending.back();
      ok_ = kind < std::size(kValueBytes);
      if (!ok_) break;
      if (kValueBytes[kind] != 0) Take(std::exchange(count, 0), kValueBytes[kind]);
      if (count-- == 0) {
        pending.pop_back();
      } else if (kind == kString) {
        String();
      } else {
        const auto inner = Number<uint32_t>();
        pending.emplace_back(inner, Number<uint64_t>());
      }
    }
  }

 private:
  int64_t size_;
  std::string_view rest_;
  bool ok_ = true;
};

// A tensor whose size is not known yet.
struct Listed {
  StoredTensor tensor;
  uint32_t type;
  int64_t room = 0;  // Up to the next tensor, or to the file's end.
};

absl::Status ReadKey(const File& file, Cursor& cursor, int64_t& alignment, Settings& settings) {
  const std::string_view key = cursor.String();
  const auto type = cursor.Number<uint32_t>();
  Cursor value = cursor;
  cursor.SkipValue(type);
  if (!cursor.ok()) return absl::OkStatus();
  if (key == "general.alignment") {
    const auto bytes = value.Number<uint32_t>();
    if (type != kU32 || bytes == 0) return file.Error("general.alignment must be a positive u32");
    alignment = bytes;
  } else if (key.ends_with(".rope.theta")) {
    if (type != kFloat) return file.Error(absl::StrCat(Printable(key), " must be an f32"));
    settings.rope_theta = value.Number<float>();
  } else if (key.ends_with(".rope.axes_dims")) {
    const auto inner = value.Number<uint32_t>();
    if (type != kArray || (inner != kU32 && inner != kI32) || value.Number<uint64_t>() != 4) {
      return file.Error(absl::StrCat(Printable(key), " must be 4 integers of 32 bits"));
    }
    for (int64_t& size : settings.rope_axes.emplace()) size = value.Number<uint32_t>();
  }
  return absl::OkStatus();
}

absl::StatusOr<Listed> ReadListing(const SharedFile& file, Cursor& cursor) {
  StoredTensor tensor{std::string(cursor.String()), file};
  const auto rank = cursor.Number<uint32_t>();
  if (rank > Shape::kMaxRank) return tensor.Error(absl::StrFormat("has %d axes", rank));
  std::vector<int64_t> sizes(rank);
  for (int64_t& size : std::views::reverse(sizes)) size = cursor.Number<int64_t>();
  const absl::StatusOr<Shape> shape = Shape::Make("its header", sizes);
  if (!shape.ok()) return tensor.Error(absl::StrCat("is unsound: ", shape.status().message()));
  tensor.shape = *shape;
  const auto type = cursor.Number<uint32_t>();
  const auto offset = cursor.Number<uint64_t>();
  if (std::cmp_greater(offset, file->size())) {
    return tensor.Error("starts past the end of the file, which is truncated");
  }
  tensor.offset = static_cast<int64_t>(offset);
  return Listed{std::move(tensor), type};
}

int64_t BytesIn(WeightFormat format, const Shape& shape) {
  return shape.elements() * TraitsOf(format).run_bytes / TraitsOf(format).run_weights;
}

// Whether the tensor's first codes have no 3, as they would if scales were read as codes.
absl::StatusOr<bool> ReadsAsTernary(const StoredTensor& tensor, WeightFormat layout) {
  constexpr int64_t kSampleBytes = 64 << 10;
  ABSL_ASSIGN_OR_RETURN(
      const std::string sample,
      tensor.file->Read(tensor.offset, std::min(kSampleBytes, BytesIn(layout, tensor.shape))));
  const size_t block_bytes = layout == kQ2_0 ? 18 : 34;
  const size_t scale_at = layout == kTq2_0_g128 ? 32 : 0;
  for (size_t i = 0; i < sample.size(); ++i) {
    const bool is_scale = i % block_bytes / 2 == scale_at / 2;
    if (!is_scale && (sample[i] & sample[i] >> 1 & 0x55) != 0) return false;
  }
  return true;
}

// A file has one layout for type 42. Its tensors' sizes tell two of the three from the other, and
// their content tells those two apart.
absl::StatusOr<WeightFormat> ChooseSharedLayout(const std::vector<Listed>& listed,
                                                int64_t alignment) {
  std::vector<WeightFormat> layouts(std::begin(kSharedLayouts), std::end(kSharedLayouts));
  const StoredTensor* latest = nullptr;
  for (const auto& [tensor, type, room] : listed) {
    if (type != kSharedType) continue;
    latest = &tensor;
    std::erase_if(layouts, [&](WeightFormat layout) {
      const int64_t spare = room - BytesIn(layout, tensor.shape);
      return spare < 0 || (spare >= alignment && &tensor != &listed.back().tensor);
    });
    if (layouts.empty()) {
      return tensor.Error(absl::StrFormat(
          "has %d bytes for shape %v, which fits no layout of type 42 that the other tensors have; "
          "the file is truncated or corrupt",
          room, tensor.shape));
    }
  }
  for (const auto& [tensor, type, room] : listed) {
    if (type != kSharedType || layouts.size() == 1) continue;
    for (const WeightFormat layout : std::exchange(layouts, {})) {
      ABSL_ASSIGN_OR_RETURN(const bool is_ternary, ReadsAsTernary(tensor, layout));
      if (is_ternary) layouts.push_back(layout);
    }
    if (layouts.empty()) return tensor.Error("is not ternary in any layout of type 42");
  }
  if (layouts.size() == 1 || latest == nullptr) return layouts.front();
  return latest->Error(absl::StrCat("and the others of type 42 could be ", Name(layouts[0]), " or ",
                                    Name(layouts[1]), ", and nothing tells which"));
}

absl::Status Add(Listed listed, WeightFormat shared_layout, Checkpoint& checkpoint) {
  auto& [tensor, type, room] = listed;
  const auto* const known =
      std::ranges::find(kTensorTypes, type, [](auto row) { return row.first; });
  if (known == std::end(kTensorTypes) && type != kSharedType) {
    tensor.type = absl::StrCat(type, " of GGUF");
    return checkpoint.Add(std::move(tensor));  // Nothing will read it.
  }
  tensor.format = type == kSharedType ? shared_layout : known->second;
  tensor.type = absl::AsciiStrToUpper(Name(*tensor.format));
  tensor.bytes = BytesIn(*tensor.format, tensor.shape);
  ABSL_RETURN_IF_ERROR(checkpoint.Add(tensor));
  return tensor.bytes <= room ? absl::OkStatus() : tensor.Error("overlaps the next one");
}

}  // namespace

absl::Status ReadGguf(const SharedFile& file, Checkpoint& checkpoint) {
  ABSL_ASSIGN_OR_RETURN(const std::string header,
                        file->Read(0, std::min(file->size(), File::kMaxHeaderBytes)));
  Cursor cursor(header);
  cursor.Take(4);
  const auto version = cursor.Number<uint32_t>();
  if (cursor.ok() && version != 2 && version != 3) {
    return file->Error(
        absl::StrFormat("its GGUF version is %d; it must be 2 or 3, and little-endian", version));
  }
  const auto tensors = cursor.Number<uint64_t>();
  const auto keys = cursor.Number<uint64_t>();
  if (tensors > Checkpoint::kMaxTensors) {
    return file->Error(
        absl::StrFormat("it lists %d tensors; the most is %d", tensors, Checkpoint::kMaxTensors));
  }
  int64_t alignment = 32;
  // Each key takes some of the header, so a false count soon runs into its end.
  for (uint64_t i = 0; i < keys && cursor.ok(); ++i) {
    ABSL_RETURN_IF_ERROR(ReadKey(*file, cursor, alignment, checkpoint.settings));
  }
  std::vector<Listed> listed;
  while (listed.size() < tensors && cursor.ok()) {
    ABSL_ASSIGN_OR_RETURN(listed.emplace_back(), ReadListing(file, cursor));
  }
  if (!cursor.ok()) {
    return file->Error(absl::StrFormat(
        "its GGUF header is truncated or corrupt at byte %d, or has more than %d bytes",
        cursor.position(), File::kMaxHeaderBytes));
  }

  std::ranges::stable_sort(listed, {}, [](const Listed& entry) { return entry.tensor.offset; });
  int64_t next = file->size();
  for (Listed& entry : std::views::reverse(listed)) {
    entry.tensor.offset += RoundUp(cursor.position(), alignment);
    entry.room = std::max<int64_t>(next - entry.tensor.offset, 0);
    next = std::min(next, entry.tensor.offset);
  }
  ABSL_ASSIGN_OR_RETURN(const WeightFormat shared_layout, ChooseSharedLayout(listed, alignment));
  for (Listed& entry : listed) {
    ABSL_RETURN_IF_ERROR(Add(std::move(entry), shared_layout, checkpoint));
  }
  return absl::OkStatus();
}

}  // namespace ternd::checkpoint
