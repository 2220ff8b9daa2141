#pragma once

#include <cstdint>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/types/span.h"

namespace ternd::client {

// kBool takes a byte, and is only for masks. kU8 is only for the results of Decode().
enum class DType : uint8_t { kF32 = 1, kF16 = 2, kBF16 = 3, kBool = 4, kU8 = 5 };

// Takes over the memory of `values` without copying it.
template <class T>
absl::Cord ToCord(std::vector<T> values) {
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                               values.size() * sizeof(T));
  return absl::MakeCordFromExternal(bytes, [owner = std::move(values)] {});
}

// A dense row-major array. Copies share their bytes, and so does the network: neither sending nor
// receiving a tensor copies it. For memory that is not in a vector, see absl::MakeCordFromExternal.
struct Tensor {
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  absl::Cord data;

  static Tensor F32(std::vector<int64_t> shape, std::vector<float> values) {
    return {DType::kF32, std::move(shape), ToCord(std::move(values))};
  }

  static Tensor Bool(std::vector<int64_t> shape, std::vector<uint8_t> values) {
    return {DType::kBool, std::move(shape), ToCord(std::move(values))};
  }

  // A copy of the bytes as values of type T: float for F32, and any 16-bit type for the others.
  template <class T>
  std::vector<T> ToVector() const {
    std::vector<T> values(data.size() / sizeof(T));
    const absl::Span<char> bytes(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
    std::ignore = absl::CopyCordToSpan(data, bytes);
    return values;
  }
};

}  // namespace ternd::client
