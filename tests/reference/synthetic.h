#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/formats/host_weight.h"
#include "tests/reference/host_tensor.h"
#include "tests/reference/reference.h"

// Seeded inputs, which do not depend on the thread count or on the standard library's generators.
namespace ternd::reference {

// SplitMix64.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Bits();
  int64_t Between(int64_t low, int64_t high);  // Both included.
  float Uniform();                             // In (0, 1].
  float Normal();

 private:
  uint64_t state_;
};

// F32.
HostTensor NormalTensor(Random& random, std::vector<int64_t> shape, float mean = 0,
                        float deviation = 1);

// Uniform signs and log-normal scales, sized so that a product keeps its input's variance.
std::shared_ptr<const HostWeight> RandomWeight(Random& random, int64_t rows, int64_t columns);

// A copy of `weight` in which `edit` has seen every block.
std::shared_ptr<const HostWeight> EditWeight(
    const HostWeight& weight,
    absl::FunctionRef<void(int64_t row, int64_t group, TernaryBlock& block)> edit);

// Residual streams, from the tamest to the likeness of the real model's.
enum class Family : uint8_t {
  kPlain,    // Unit normal.
  kUneven,   // Each channel has its own size and offset, and attention is sharper.
  kLoud,     // Uneven, with 12 channels 30 times as large.
  kMassive,  // Uneven and 30 times as large, with 3 channels near 1200 and a few values of 41,000.
};

inline constexpr std::array kFamilies = {Family::kPlain, Family::kUneven, Family::kLoud,
                                         Family::kMassive};

std::string_view Name(Family family);

// The defaults are FLUX.2 Klein 4B's.
struct StackShape {
  int64_t tokens = 0;
  int64_t num_heads = 24;
  int64_t head_dim = 128;
  int64_t mlp_width = 9216;
  int64_t blocks = 1;

  int64_t width() const { return num_heads * head_dim; }
};

// F32 inputs. Generators in the same state give the same weights for any tokens and family.
StackInputs RandomStack(Random& random, const StackShape& shape, Family family = Family::kPlain);

}  // namespace ternd::reference
