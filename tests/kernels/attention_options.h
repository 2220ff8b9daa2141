#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "tests/kernels/attention_checks.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/jagged.h"

// The fixture of attention_options_test.cc and attention_isolation_test.cc.
namespace ternd::test {

inline constexpr std::array kCausals = {Causal::kNone, Causal::kTopLeft, Causal::kBottomRight};

struct OptionSizes {
  int64_t batch = 1, heads = 2, kv_heads = heads;
  int64_t queries = 70, keys = 150;
  int64_t dim = 64, value_dim = dim;
  DType dtype = DType::kF32;
  AttentionLayout layout = AttentionLayout::kBhsd;
};

// `sees` gets the number of a row, counted over all axes but the last, and of a key.
inline AttentionMask MaskOf(const Lengths& sizes,
                            absl::FunctionRef<bool(int64_t row, int64_t key)> sees) {
  const Shape shape = Shape::Make("mask", sizes).value();
  const int64_t keys = sizes.empty() ? 1 : sizes.back();
  std::string flags(shape.elements(), 0);
  for (int64_t i = 0; i < shape.elements(); ++i) {
    if (sees(i / keys, i % keys)) flags[i] = static_cast<char>(1 + i % 255);  // Any but 0 is true.
  }
  return {shape, absl::Cord(flags)};
}

class AttentionOptionsTest : public KernelTest {
 protected:
  using Sizes = OptionSizes;

  AttentionInputs Make(const Sizes& s) {
    auto tensor = [&](int64_t heads, int64_t tokens, int64_t dim) {
      Lengths shape = {s.batch, heads, tokens, dim};
      if (s.layout == AttentionLayout::kBshd) std::swap(shape[1], shape[2]);
      return reference::NormalTensor(random_, shape).As(s.dtype);
    };
    return {tensor(s.heads, s.queries, s.dim), tensor(s.kv_heads, s.keys, s.dim),
            tensor(s.kv_heads, s.keys, s.value_dim), s.layout};
  }

  AttentionInputs MakeJagged(const Lengths& queries, const Lengths& keys, Sizes sizes = {}) {
    const SequenceBounds bounds{Offsets(queries), queries == keys ? Lengths() : Offsets(keys)};
    sizes.batch = 1;
    sizes.queries = Offsets(queries).back();
    sizes.keys = Offsets(keys).back();
    sizes.layout = AttentionLayout::kBshd;
    AttentionInputs in = Make(sizes);
    for (HostTensor* tensor : {&in.q, &in.k, &in.v}) tensor->shape.erase(tensor->shape.begin());
    in.sequences = bounds;
    return in;
  }

  AttentionMask RandomMask(const Lengths& sizes, float density) {
    return MaskOf(sizes, [&](int64_t, int64_t) { return random_.Uniform() <= density; });
  }

  // A sixth of them are zero.
  Lengths RandomLengths(int64_t count, int64_t most) {
    Lengths lengths(count);
    for (int64_t& length : lengths) length = std::max<int64_t>(random_.Between(-most / 5, most), 0);
    return lengths;
  }

  void ExpectWithinBound(const AttentionInputs& in) {
    EXPECT_TRUE(IsNear(Compute(in), Expected(in), in.q.dtype, precision())) << Describe(in);
  }
};

}  // namespace ternd::test
