// Takes an input as a row in each weight format. Converting it must not change a value.
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/log/check.h"
#include "kernels/formats/host_weight.h"

namespace ternd {
namespace {

std::vector<float> Values(const HostWeight& weight) {
  std::vector<float> values(weight.type().columns());
  weight.DecodeRow(0, values.data());
  return values;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (int number = 0; number <= static_cast<int>(WeightFormat::kBf16); ++number) {
    const FormatTraits& traits = TraitsOf(static_cast<WeightFormat>(number));
    const int64_t runs = static_cast<int64_t>(size) / traits.run_bytes;
    const auto type = WeightType::Make(traits.format, {1, runs * traits.run_weights});
    if (!type.ok()) continue;
    const auto weight = HostWeight::Make(*type, {data, data + type->bytes()});
    if (!weight.ok()) continue;
    if (const auto ternary = weight->AsTernary()) {
      CHECK(Values(*ternary) == Values(*weight)) << traits.name;
    }
  }
  return 0;
}

}  // namespace ternd
