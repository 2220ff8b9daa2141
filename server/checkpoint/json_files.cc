// The readers of all that is JSON: safetensors headers, indexes of shards, and configs.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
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

using Json = nlohmann::json;

// `what` names those bytes of the file in messages.
absl::StatusOr<Json> ReadObject(const File& file, std::string_view what, int64_t offset,
                                uint64_t size) {
  if (size > File::kMaxHeaderBytes) {
    return file.Error(
        absl::StrFormat("%s has %d bytes; the most is %d", what, size, File::kMaxHeaderBytes));
  }
  ABSL_ASSIGN_OR_RETURN(const std::string text, file.Read(offset, static_cast<int64_t>(size)));
  try {
    Json json = Json::parse(text);
    if (json.is_object()) return json;
    return file.Error(absl::StrCat(what, " is not a JSON object"));
  } catch (const Json::exception& error) {
    return file.Error(absl::StrCat(what, " is not JSON in UTF-8: ", Printable(error.what())));
  }
}

// Null if there is no such member.
const Json& Member(const Json& object, std::string_view key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

// Tools that rewrite JSON may turn 32 into 32.0.
std::optional<int64_t> AsCount(const Json& json) {
  constexpr double kLargest = 0x1p52;
  const double value = json.is_number() ? json.get<double>() : -1;
  if (value < 0 || value > kLargest || value != std::floor(value)) return std::nullopt;
  return static_cast<int64_t>(value);
}

std::optional<std::vector<int64_t>> AsCounts(const Json& json) {
  if (!json.is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const Json& element : json) {
    if (!AsCount(element)) return std::nullopt;
    counts.push_back(*AsCount(element));
  }
  return counts;
}

absl::Status Describe(const Json& entry, int64_t data_start, StoredTensor& tensor) {
  const Json& type = Member(entry, "dtype");
  const auto sizes = AsCounts(Member(entry, "shape"));
  const auto range = AsCounts(Member(entry, "data_offsets"));
  if (!type.is_string() || !sizes || !range || range->size() != 2 ||
      !std::ranges::is_sorted(*range)) {
    return tensor.Error("must have a dtype, a shape and two data_offsets in order");
  }
  const absl::StatusOr<Shape> shape = Shape::Make("its header", *sizes);
  if (!shape.ok()) return tensor.Error(absl::StrCat("is unsound: ", shape.status().message()));
  tensor.type = type.get<std::string>();
  tensor.shape = *shape;
  tensor.offset = data_start + range->front();
  tensor.bytes = range->back() - range->front();

  if (tensor.type == "F32" || tensor.type == "F16" || tensor.type == "BF16") {
    tensor.format = *ParseWeightFormat(absl::AsciiStrToLower(tensor.type));
  } else if (tensor.type != "U32") {
    return absl::OkStatus();  // Nothing will read it.
  }
  const int64_t bytes = shape->elements() * (tensor.format ? SizeOf(*tensor.FloatType()) : 4);
  if (tensor.bytes == bytes) return absl::OkStatus();
  return tensor.Error(absl::StrFormat("has %d bytes; shape %v in %s takes %d", tensor.bytes, *shape,
                                      tensor.type, bytes));
}

}  // namespace

absl::Status ReadSafetensors(const SharedFile& file, Checkpoint& checkpoint) {
  constexpr int64_t kStart = sizeof(uint64_t);
  ABSL_ASSIGN_OR_RETURN(const std::string length, file->Read(0, kStart));
  const auto size = LoadUnaligned<uint64_t>(reinterpret_cast<const uint8_t*>(length.data()));
  ABSL_ASSIGN_OR_RETURN(const Json header,
                        ReadObject(*file, "its safetensors header", kStart, size));
  int64_t data_bytes = 0;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    StoredTensor tensor{name, file};
    ABSL_RETURN_IF_ERROR(Describe(entry, kStart + static_cast<int64_t>(size), tensor));
    data_bytes += tensor.bytes;
    ABSL_RETURN_IF_ERROR(checkpoint.Add(tensor));
    if (data_bytes > file->size()) return tensor.Error("overlaps another, or others do");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, std::string>> ReadShardIndex(const File& file) {
  ABSL_ASSIGN_OR_RETURN(const Json index, ReadObject(file, "it", 0, file.size()));
  const Json& map = Member(index, "weight_map");
  if (!map.is_object() || !std::ranges::all_of(map, &Json::is_string)) {
    return file.Error("weight_map must give a file's name for each tensor");
  }
  return map.get<std::map<std::string, std::string>>();
}

absl::Status ReadConfig(const File& file, Checkpoint& checkpoint) {
  ABSL_ASSIGN_OR_RETURN(const Json config, ReadObject(file, "it", 0, file.size()));
  Settings& settings = checkpoint.settings;
  for (const auto& [key, setting] : {std::pair("eps", &settings.eps),
                                     {"rope_theta", &settings.rope_theta},
                                     {"batch_norm_eps", &settings.batch_norm_eps}}) {
    const Json& value = Member(config, key);
    if (value.is_null()) continue;
    if (!value.is_number()) return file.Error(absl::StrCat(key, " must be a number"));
    *setting = value.get<double>();
  }
  if (const Json& groups = Member(config, "norm_num_groups"); !groups.is_null()) {
    settings.norm_groups = AsCount(groups);
    if (!settings.norm_groups) return file.Error("norm_num_groups must be a whole number");
  }
  if (const Json& axes = Member(config, "axes_dims_rope"); !axes.is_null()) {
    const auto sizes = AsCounts(axes);
    if (!sizes || sizes->size() != 4) return file.Error("axes_dims_rope must be 4 whole numbers");
    std::ranges::copy(*sizes, settings.rope_axes.emplace().begin());
  }
  return absl::OkStatus();
}

}  // namespace ternd::checkpoint
