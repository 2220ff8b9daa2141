// What a query does not see cannot reach it.

#include <algorithm>
#include <utility>
#include <vector>

#include "tests/kernels/attention_options.h"

namespace ternd::test {
namespace {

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
          ASSERT_FALSE(AllFinite(Rows(result, query))) << Describe(in) << ", query " << query;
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

TEST_P(AttentionOptionsTest, NanAndInfinityStayHiddenUnderEachKindOfMask) {
  int turn = 0;
  for (const int dim : {64, 128, 200}) {
    for (const int queries : {3, 300}) {
      const Sizes sizes{2, 2, 1, queries, 420, dim};
      std::vector<AttentionInputs> kinds(6, Make(sizes));
      kinds[0].causal = Causal::kTopLeft;
      kinds[1].causal = Causal::kBottomRight;
      kinds[2].mask = MaskOf(
          {2, 1, 1, 420}, [](int64_t b, int64_t key) { return b == 1 || key < 130 || key > 140; });
      kinds[3].mask = RandomMask({2, queries, 420}, 0.5F);
      kinds[4].sequences.key_lengths = {133, 419};
      kinds[5] = MakeJagged({queries, queries, queries}, {133, 286, 421}, sizes);
      for (AttentionInputs& in : kinds) {
        const DType dtype = kDTypes[(turn + turn / 6) % 3];
        for (HostTensor* x : {&in.q, &in.k, &in.v}) *x = x->As(dtype);
        ExpectPoisonToReachOnlyThoseWhoSeeIt(in, {133, 839}, kPoisons[turn++ % kPoisons.size()],
                                             precision(),
                                             [&](const auto& x) { return Compute(x); });
      }
    }
  }
}

// Few queries have their keys shared out, and here most shares are hidden or far below the best.
TEST_P(AttentionOptionsTest, SharesOfTheKeysMayHaveNoWeight) {
  for (const float scale : {0.125F, -3.0F}) {
    AttentionInputs in = Make({1, 4, 2, 3, 9000, 64, 64, DType::kF16});
    in.scale = scale;
    in.mask = MaskOf(
        {3, 9000}, [](int64_t query, int64_t key) { return query > 0 && key / 1500 % 3 == query; });
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionOptionsTest, HugePaddingCostsNoPrecision) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    AttentionInputs in =
        Make({.heads = 1, .queries = 200, .keys = 400, .dim = 128, .dtype = dtype});
    for (HostTensor* x : {&in.k, &in.v}) std::ranges::fill(Rows(*x, 300, 100), 0x1p100F);
    in.sequences.key_lengths = {300};
    ExpectWithinBound(in);
    in.sequences = {};
    in.mask = MaskOf({400}, [](int64_t, int64_t key) { return key < 300; });
    ExpectWithinBound(in);
  }
}

TEST_P(AttentionOptionsTest, ASequenceHasTheSameBitsWhateverItsNeighbours) {
  int turn = 0;
  for (const DType dtype : kDTypes) {
    for (const auto& [queries, keys] : {std::pair{275, 530}, {2, 2100}}) {
      for (const Causal causal : kCausals) {
        const Sizes sizes{
            .heads = 4, .kv_heads = 2, .dim = turn++ % 2 == 0 ? 128 : 64, .dtype = dtype};
        // Its neighbours have now more queries than it has, and now as few.
        const int64_t before = turn % 4 < 2 ? 400 : 1;
        AttentionInputs batch = MakeJagged({before, queries, 1}, {21, keys, 50}, sizes);
        batch.causal = causal;
        const SequenceBounds& bounds = batch.sequences;
        const HostTensor alone = Compute(AttentionInputs{.q = Slice(batch.q, bounds.seq_offsets, 1),
                                                         .k = Slice(batch.k, bounds.key_offsets, 1),
                                                         .v = Slice(batch.v, bounds.key_offsets, 1),
                                                         .causal = causal,
                                                         .sequences = {{0, queries}, {0, keys}}});
        SpoilNeighbours(batch.q, bounds.seq_offsets);
        SpoilNeighbours(batch.k, bounds.key_offsets);
        SpoilNeighbours(batch.v, bounds.key_offsets);
        EXPECT_TRUE(SameBits(Slice(Compute(batch), bounds.seq_offsets, 1), alone))
            << Describe(batch);
      }
    }
  }
}

// They fill the rest of its last tile of queries, and their best scores come late.
TEST_P(AttentionOptionsTest, LoudQueriesOfTheNextSequenceChangeNoBits) {
  for (const DType dtype : kDTypes) {
    AttentionInputs in = MakeJagged({35, 40}, {500, 9}, {.dtype = dtype});
    const Lengths offsets = in.sequences.seq_offsets;
    const HostTensor quiet = Slice(Compute(in), offsets, 0);
    for (float& value : Rows(in.q, 2 * 35, 2 * 40)) value *= 128;
    EXPECT_TRUE(SameBits(Slice(Compute(in), offsets, 0), quiet)) << Describe(in);
  }
}

TEST_P(AttentionOptionsTest, ABatchEntryHasTheSameBitsAlone) {
  for (const auto& [queries, keys] : {std::pair{1, 1500}, {200, 300}}) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      const AttentionInputs batch = Make({9, 4, 1, queries, keys, 128, 128, dtype});
      auto first = [](HostTensor x) {
        x.values.resize(x.values.size() / std::exchange(x.shape[0], 1));
        return x;
      };
      const AttentionInputs alone{first(batch.q), first(batch.k), first(batch.v)};
      EXPECT_TRUE(SameBits(first(Compute(batch)), Compute(alone))) << Describe(batch);
    }
  }
}

}  // namespace
}  // namespace ternd::test
