// Masks, jagged batches, grouped heads and values of another size.

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "absl/functional/function_ref.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/jagged.h"

namespace ternd::test {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::array kCausals = {Causal::kNone, Causal::kTopLeft, Causal::kBottomRight};

// Far above rounding error, and below what one key too many or too few does to some row.
constexpr double kWorstRowBound = 0.05;

struct Sizes {
  int64_t batch = 1, heads = 2, kv_heads = heads;
  int64_t queries = 70, keys = 150;
  int64_t dim = 64, value_dim = dim;
  DType dtype = DType::kF32;
  AttentionLayout layout = AttentionLayout::kBhsd;
};

// `sees` gets the number of a row, counted over all axes but the last, and of a key.
AttentionMask MaskOf(const Lengths& sizes, absl::FunctionRef<bool(int64_t row, int64_t key)> sees) {
  const Shape shape = Shape::Make("mask", sizes).value();
  const int64_t keys = sizes.empty() ? 1 : sizes.back();
  std::string flags(shape.elements(), 0);
  for (int64_t i = 0; i < shape.elements(); ++i) {
    if (sees(i / keys, i % keys)) flags[i] = static_cast<char>(1 + i % 255);  // Any but 0 is true.
  }
  return {shape, absl::Cord(flags)};
}

// One sequence of a jagged tensor.
HostTensor Slice(HostTensor tensor, const Lengths& offsets, int64_t sequence) {
  const int64_t tokens = offsets[sequence + 1] - offsets[sequence];
  const int64_t heads = tensor.shape[1];
  const absl::Span<float> rows = Rows(tensor, offsets[sequence] * heads, tokens * heads);
  return {tensor.dtype, {tokens, heads, tensor.shape[2]}, {rows.begin(), rows.end()}};
}

class AttentionOptionsTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (!device().info().attention_options) GTEST_SKIP() << "this device has no kernel for them";
  }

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

  Lengths RandomLengths(int64_t count, int64_t most) {
    Lengths lengths(count);
    for (int64_t& length : lengths) length = std::max<int64_t>(random_.Between(-most / 5, most), 0);
    return lengths;
  }

  void ExpectWithinBound(const AttentionInputs& in) {
    const auto error = reference::MeasureError(Compute(in), reference::Attention(in));
    EXPECT_LE(error.whole, reference::AttentionBound(in.q.dtype).For(precision()))
        << Describe(in) << ": " << error;
    // One wrong row could hide in the whole. Its error is infinite if it should have been zeros.
    EXPECT_LE(error.worst_row, kWorstRowBound) << Describe(in) << ": " << error;
  }
};

TEST_P(AttentionOptionsTest, ValuesMayHaveAnotherSize) {
  for (const auto& [dim, value_dim] : {std::pair{192, 128}, {64, 512}, {512, 9}, {7, 33}}) {
    for (const DType dtype : kDTypes) {
      ExpectWithinBound(Make({.keys = 600, .dim = dim, .value_dim = value_dim, .dtype = dtype}));
    }
  }
}

TEST_P(AttentionOptionsTest, HeadsMayShareKeysAndValues) {
  for (const int kv_heads : {1, 2, 3}) {
    for (const int queries : {1, 400}) {
      ExpectWithinBound(Make({.heads = 6, .kv_heads = kv_heads, .queries = queries}));
      ExpectWithinBound(
          Make({2, 6, kv_heads, queries, 40, 64, 64, DType::kBF16, AttentionLayout::kBshd}));
    }
  }
}

TEST_P(AttentionOptionsTest, CausalMeetsEitherCorner) {
  for (const auto& [queries, keys] : {std::pair{1, 1},
                                      {33, 33},
                                      {513, 513},
                                      {1100, 1100},
                                      {1, 913},
                                      {913, 1},
                                      {70, 600},
                                      {600, 70}}) {
    AttentionInputs in = Make({.queries = queries, .keys = keys, .dtype = kDTypes[queries % 3]});
    for (const Causal causal : {Causal::kTopLeft, Causal::kBottomRight}) {
      in.causal = causal;
      ExpectWithinBound(in);
    }
  }
}

TEST_P(AttentionOptionsTest, AMaskBroadcastsAlongAnyAxes) {
  for (int broadcast = 0; broadcast < 16; ++broadcast) {
    Lengths shape = {2, 4, 37, 530};
    for (int axis = 0; axis < 4; ++axis)
      shape[axis] = (broadcast >> axis & 1) != 0 ? 1 : shape[axis];
    while (!shape.empty() && shape.front() == 1) shape.erase(shape.begin());
    AttentionInputs in =
        Make({.batch = 2,
              .heads = 4,
              .kv_heads = 2,
              .queries = 37,
              .keys = 530,
              .layout = broadcast % 3 == 0 ? AttentionLayout::kBshd : AttentionLayout::kBhsd});
    in.mask = RandomMask(shape, 0.7F);
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionOptionsTest, AMaskMayHideWholeTilesAnywhere) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    AttentionInputs in = Make({.heads = 1, .queries = 200, .keys = 1700, .dtype = dtype});
    auto expect_right = [&](absl::FunctionRef<bool(int64_t, int64_t)> sees) {
      in.mask = MaskOf({200, 1700}, sees);
      ExpectWithinBound(in);
    };
    expect_right([](int64_t query, int64_t key) { return std::abs(8 * query - key) < 50; });
    expect_right([](int64_t query, int64_t key) { return key == 1699 - 7 * query; });
    expect_right([](int64_t, int64_t key) { return key >= 608 && key < 1301; });
    expect_right([](int64_t, int64_t key) { return key < 3 || key > 1600; });
  }
}

TEST_P(AttentionOptionsTest, AMaskTakesAnyScale) {
  AttentionInputs in = Make({.keys = 600});
  in.mask = RandomMask({70, 600}, 0.005F);
  for (const float scale : {0.0F, -0.125F}) {
    in.scale = scale;
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionOptionsTest, AQueryThatSeesNothingGetsZerosEvenIfItIsNan) {
  AttentionInputs in = Make({.heads = 1, .queries = 8, .keys = 8});
  in.mask = MaskOf({8, 8}, [](int64_t query, int64_t) { return query < 4; });
  std::ranges::fill(Rows(in.q, 5), kNan);
  HostTensor result = Compute(in);
  EXPECT_EQ(std::ranges::count(Rows(result, 4, 4), 0.0F), 4 * 64);
  ExpectWithinBound(in);
}

TEST_P(AttentionOptionsTest, KeyLengthsHideThePaddingWhateverItHolds) {
  for (const Causal causal : kCausals) {
    AttentionInputs in = Make({.batch = 5, .heads = 1, .keys = 600, .dtype = DType::kBF16});
    in.causal = causal;
    in.sequences.key_lengths = {600, 0, 513, 1, 45};
    ExpectWithinBound(in);
    const HostTensor clean = Compute(in);
    for (int64_t b = 0; b < 5; ++b) {
      const int64_t length = in.sequences.key_lengths[b];
      std::ranges::fill(Rows(in.k, b * 600 + length, 600 - length), kNan);
      std::ranges::fill(Rows(in.v, b * 600 + length, 600 - length), kNan);
    }
    EXPECT_TRUE(SameBits(Compute(in), clean)) << Describe(in);
  }
}

TEST_P(AttentionOptionsTest, AHiddenKeyOrValueReachesOnlyTheQueriesThatSeeIt) {
  constexpr int64_t kTokens = 620, kSpoiled = 555;
  for (const DType dtype : kDTypes) {
    AttentionInputs causal =
        Make({.heads = 1, .queries = kTokens, .keys = kTokens, .dtype = dtype});
    AttentionInputs window = causal;
    causal.causal = Causal::kTopLeft;
    window.mask = MaskOf({kTokens, kTokens}, [](int64_t query, int64_t key) {
      return key <= query && key > query - 70;
    });
    for (const AttentionInputs& clean : {causal, window}) {
      HostTensor expected = Compute(clean);
      for (const auto& [tensor, poison] : {std::pair{&AttentionInputs::k, kNan},
                                           {&AttentionInputs::v, kNan},
                                           {&AttentionInputs::v, -kInfinity}}) {
        AttentionInputs in = clean;
        Rows(in.*tensor, kSpoiled)[3] = poison;
        HostTensor result = Compute(in);
        EXPECT_EQ(Rows(result, 0, kSpoiled), Rows(expected, 0, kSpoiled)) << Describe(in);
        for (int64_t query = kSpoiled; query < kTokens; ++query) {
          ASSERT_FALSE(std::isfinite(Rows(result, query)[3]))
              << Describe(in) << ", query " << query;
          if (tensor == &AttentionInputs::k) continue;
          ASSERT_NEAR(Rows(result, query)[4], Rows(expected, query)[4], 1e-5) << Describe(in);
        }
      }
    }
  }
}

TEST_P(AttentionOptionsTest, AHiddenKeyNeverOutscoresTheRest) {
  AttentionInputs in = Make({.heads = 1});
  in.mask = MaskOf({150}, [](int64_t, int64_t key) { return key != 40; });
  std::ranges::fill(Rows(in.k, 40), 1e30F);
  ExpectWithinBound(in);
}

TEST_P(AttentionOptionsTest, JaggedLengthsNeedNotFillATile) {
  for (const Causal causal : kCausals) {
    const Lengths lengths = {913, 0, 513, 300, 1, 128, 0};
    for (const Lengths& queries : {lengths, Lengths{5, 40, 0, 400, 33, 1, 0}}) {
      AttentionInputs in = MakeJagged(queries, lengths);
      in.causal = causal;
      ExpectWithinBound(in);
    }
  }
}

TEST_P(AttentionOptionsTest, JaggedBatchesMayBeEmpty) {
  for (const Lengths& lengths : {Lengths{}, Lengths{0, 0}}) {
    EXPECT_EQ(Compute(MakeJagged(lengths, lengths, {.value_dim = 8})).shape, (Lengths{0, 2, 8}));
  }
  EXPECT_EQ(Compute(MakeJagged({3}, {0}, {.value_dim = 8})).values, std::vector<float>(3 * 2 * 8));
}

TEST_P(AttentionOptionsTest, ASequenceHasTheSameBitsAloneAndBetweenNans) {
  for (const Causal causal : kCausals) {
    AttentionInputs batch = MakeJagged({900, 75, 10}, {21, 530, 50}, {.heads = 4, .kv_heads = 2});
    batch.causal = causal;
    const SequenceBounds& bounds = batch.sequences;
    const AttentionInputs alone{.q = Slice(batch.q, bounds.seq_offsets, 1),
                                .k = Slice(batch.k, bounds.key_offsets, 1),
                                .v = Slice(batch.v, bounds.key_offsets, 1),
                                .causal = causal,
                                .sequences = {{0, 75}, {0, 530}}};
    for (HostTensor* tensor : {&batch.k, &batch.v}) {
      std::ranges::fill(Rows(*tensor, 0, 21 * 2), kNan);
      std::ranges::fill(Rows(*tensor, 551 * 2, 50 * 2), kNan);
    }
    EXPECT_TRUE(SameBits(Slice(Compute(batch), bounds.seq_offsets, 1), Compute(alone)));
  }
}

TEST_P(AttentionOptionsTest, RandomCombinationsAreWithinBound) {
  auto coin = [&] { return random_.Between(0, 1) == 1; };
  for (int i = 0; i < 90; ++i) {
    const int64_t kv_heads = random_.Between(1, 2);
    const Sizes s{random_.Between(1, 4),
                  kv_heads * random_.Between(1, 3),
                  kv_heads,
                  random_.Between(4, 200),
                  random_.Between(1, 700),
                  random_.Between(24, 100),
                  random_.Between(24, 100),
                  kDTypes[i % 3],
                  coin() ? AttentionLayout::kBhsd : AttentionLayout::kBshd};
    const bool jagged = coin();
    Lengths keys = jagged ? RandomLengths(s.batch, s.keys) : Lengths(s.batch, s.keys);
    AttentionInputs in = jagged ? MakeJagged(RandomLengths(s.batch, s.queries), keys, s) : Make(s);
    in.causal = kCausals[i / 3 % 3];
    if (coin()) {
      for (int64_t& length : keys) length = random_.Between(0, length);
      in.sequences.key_lengths = keys;
    }
    if (!jagged && coin()) {
      Lengths shape = {s.batch, s.heads, s.queries, s.keys};
      for (int64_t& size : shape) size = coin() ? size : 1;
      in.mask = RandomMask(shape, random_.Uniform());
    }
    ExpectWithinBound(in);
  }
}

TERND_ON_EVERY_TARGET(AttentionOptionsTest);

}  // namespace
}  // namespace ternd::test
