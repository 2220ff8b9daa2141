// Masks, jagged batches, grouped heads and values of another size.

#include "tests/kernels/attention_options.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

namespace ternd::test {
namespace {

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

// A GPU puts up to 16 heads of a group into one tile, which they need not fill.
TEST_P(AttentionOptionsTest, GroupsMayHaveAnySize) {
  int turn = 0;
  for (const int group : {5, 7, 12, 16, 17, 32}) {
    for (const int dim : {64, 128}) {
      AttentionInputs in = Make({1, 2 * group, 2, 45, 200, dim, dim, kDTypes[turn % 3]});
      in.causal = kCausals[turn / 3 % 3];
      if (turn++ % 4 == 1) in.mask = RandomMask({2 * group, 45, 200}, 0.5F);
      ExpectWithinBound(in);
    }
  }
}

TEST_P(AttentionOptionsTest, NarrowResultsAreRoundedOnceOrRefused) {
  for (const auto& [queries, keys] : {std::pair{200, 300}, {2, 2500}}) {
    AttentionInputs in = MakeJagged({queries, 5}, {keys, 9}, {.kv_heads = 1, .value_dim = 136});
    in.causal = Causal::kBottomRight;
    ExpectNarrowOutputsAreRoundedOnce(in);
    Rows(in.v, 0)[135] = 1e12F;
    ExpectF16Overflow(in);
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

TEST_P(AttentionOptionsTest, EachHeadSizeTakesEachKindOfMaskAcrossTiles) {
  int turn = 0;
  for (const int dim : {8, 16, 32, 40, 64, 72, 96, 128, 136, 160, 192, 248, 256, 264, 384, 512}) {
    // Narrow heads give few distinct values, so it takes more of them to judge the error.
    const Sizes sizes{.heads = dim < 32 ? 2 : 1,
                      .queries = 270,
                      .keys = 400,
                      .dim = dim,
                      .value_dim = std::max(dim, 16),
                      .dtype = kDTypes[turn++ % 3]};
    AttentionInputs in = Make(sizes);
    in.mask = RandomMask({270, 400}, 0.5F);
    ExpectWithinBound(in);
    in = MakeJagged({270, 9, 70}, {400, 200, 70}, sizes);
    in.causal = kCausals[turn / 3 % 3];
    ExpectWithinBound(in);
  }
}

// A GPU has fewer blocks than there are tiles here, so that each goes from one sequence to another.
TEST_P(AttentionOptionsTest, TakesManySequencesOfVeryUnevenLengths) {
  for (const auto& [dim, dtype, causal] : {std::tuple{64, DType::kF32, Causal::kNone},
                                           {128, DType::kBF16, Causal::kBottomRight},
                                           {168, DType::kF16, Causal::kTopLeft}}) {
    Lengths queries = RandomLengths(250, 12), keys = RandomLengths(250, 30);
    for (int i = 7; i < 250; i += 40) queries[i] = random_.Between(200, 900);
    for (int i = 7; i < 250; i += 20) keys[i] = random_.Between(200, 900);
    AttentionInputs in = MakeJagged(queries, keys, {.kv_heads = 1, .dim = dim, .dtype = dtype});
    in.causal = causal;
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionOptionsTest, TakesManyHeadsThatSeeDifferentTiles) {
  for (const int dim : {64, 128}) {
    AttentionInputs in = Make({6, 50, 2, 20, 600, dim, dim, DType::kBF16});
    in.sequences.key_lengths = {600, 0, 385, 64, 193, 599};
    in.mask = MaskOf({6, 50, 1, 600},
                     [](int64_t head, int64_t key) { return (head >> key / 128) % 2 == 1; });
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionOptionsTest, TakesFewQueriesOnManyKeys) {
  int turn = 0;
  for (const int queries : {1, 2, 5, 16, 17}) {
    for (const int group : {1, 3, 8}) {
      const int dim = std::array{128, 64, 128, 80, 256, 37, 64}[turn % 7];
      const int64_t keys = random_.Between(1500, 4200);
      const auto layout = turn % 2 == 0 ? AttentionLayout::kBhsd : AttentionLayout::kBshd;
      const int kv_heads = dim < 128 ? 2 : 1;
      AttentionInputs in = Make({2, group * kv_heads, kv_heads, queries, keys, dim, dim,
                                 kDTypes[(turn + turn / 3) % 3], layout});
      if (turn % 4 == 1) in.causal = Causal::kBottomRight;
      if (turn % 4 == 2) in.mask = RandomMask({group * kv_heads, queries, keys}, 0.3F);
      if (turn++ % 5 > 2) in.sequences.key_lengths = {random_.Between(1, 200), keys - 1};
      ExpectWithinBound(in);
    }
  }
}

TEST_P(AttentionOptionsTest, NoKeysGiveZerosUnderEachOption) {
  for (const Causal causal : kCausals) {
    AttentionInputs none = Make({.keys = 0}), hidden = Make({});
    none.causal = hidden.causal = causal;
    none.mask = RandomMask({70, 0}, 1);
    hidden.sequences.key_lengths = {0};
    for (const AttentionInputs& in : {none, hidden}) {
      EXPECT_EQ(Compute(in).values, std::vector<float>(2 * 70 * 64)) << Describe(in);
    }
  }
}

TEST_P(AttentionOptionsTest, RandomCombinationsAreWithinBound) {
  auto coin = [&] { return random_.Between(0, 1) == 1; };
  for (int i = 0; i < 90; ++i) {
    const bool long_ones = i % 10 == 0;
    const int64_t kv_heads = long_ones ? 1 : random_.Between(1, 2);
    const Sizes s{random_.Between(1, 4),
                  kv_heads * random_.Between(1, 3),
                  kv_heads,
                  long_ones ? random_.Between(500, 900) : random_.Between(4, 200),
                  random_.Between(1, long_ones ? 900 : 700),
                  random_.Between(24, i % 10 == 5 ? 512 : 130),
                  random_.Between(24, i % 10 == 5 ? 512 : 130),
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

using AttentionOptionsLargeTest = AttentionOptionsTest;

// A GPU pairs up its blocks on these, and shares out the keys of a last wave that is not full.
TEST_P(AttentionOptionsLargeTest, TakesMoreTilesOfQueriesThanAGpuHasBlocks) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "smaller tests reach all of the CPU's paths";
  ExpectWithinBound(Make({1, 4, 4, 4100, 1100, 64, 64, DType::kBF16}));
  ExpectWithinBound(Make({2, 18, 6, 1000, 900, 128, 128, DType::kF16}));
  AttentionInputs in = Make({1, 9, 9, 1950, 1500, 64, 64, DType::kBF16});
  in.mask = MaskOf({1500}, [](int64_t, int64_t key) { return key < 500 || key > 900; });
  ExpectWithinBound(in);
}

// Small tensors, spread over so much memory that offsets along one axis pass 2^31 elements.
TEST_P(AttentionOptionsLargeTest, OffsetsMayPass31Bits) {
  constexpr int64_t kTokens = 130, kDim = 128, kHead = kTokens * kDim, kFar = int64_t{1} << 31;
  AttentionInputs in = Make({2, 2, 2, kTokens, kTokens, kDim, kDim, DType::kBF16});
  Backend& backend = runner().backend();
  const absl::StatusOr<std::byte*> memory = backend.workspace().Allocate(2 * (kFar + kFar / 64));
  if (!memory.ok()) GTEST_SKIP() << memory.status();
  const Shape shape = in.q.Unplaced().shape;
  auto each_head = [&](const Tensor& dense, const Heads& spread, bool gather) {
    for (int64_t i = 0; i < 4; ++i) {
      const Matrix near{dense.AsMatrix().At(i * kTokens), dense.dtype, kTokens, kDim, kDim};
      const Matrix far{spread.At(i / 2, i % 2, 0), dense.dtype, kTokens, kDim, spread.token_stride};
      ASSERT_EQ(gather ? backend.Convert(far, near) : backend.Convert(near, far), absl::OkStatus());
    }
  };
  struct Strides {
    int64_t batch, head, token, next_tensor;
  };
  for (const auto& [batch, head, token, next] : {Strides{kFar, kHead, kDim, 2 * kHead},
                                                 {kHead, kFar, kDim, 2 * kHead},
                                                 {2 * kDim, kDim, kFar / 128, 4 * kDim}}) {
    auto view = [&](int64_t i) {
      return Heads{*memory + 2 * i * next, DType::kBF16, 2, 2, kTokens, kDim, batch, head, token};
    };
    Tensor dense{DType::kBF16, shape};
    for (int i = 0; const HostTensor* x : {&in.q, &in.k, &in.v}) {
      ASSERT_EQ(backend.Upload(x->Bytes(), dense), absl::OkStatus());
      each_head(dense, view(i++), false);
    }
    for (const Causal causal : {Causal::kNone, Causal::kTopLeft}) {
      in.causal = causal;
      in.scale = 0.1F;
      ASSERT_EQ(
          backend.Attend({view(0), view(1), view(2), view(3), *in.scale, precision(), causal}),
          absl::OkStatus());
      each_head(dense, view(3), true);
      const HostTensor result = HostTensor::FromBytes(dense, backend.Download(dense).value());
      EXPECT_TRUE(IsNear(result, Expected(in), dense.dtype, precision())) << Describe(in);
    }
  }
}

TERND_ON_EVERY_TARGET(AttentionOptionsLargeTest);

}  // namespace
}  // namespace ternd::test
