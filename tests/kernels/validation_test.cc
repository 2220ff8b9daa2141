#include <gtest/gtest.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/hstu_attention.h"
#include "kernels/ops/linear.h"
#include "server/models/single_blocks.h"
#include "tests/kernels/rejects.h"

namespace ternd::test {
namespace {

Tensor Of(absl::Span<const int64_t> sizes, DType dtype = DType::kF32) {
  return {dtype, Shape::Make("a tensor", sizes).value()};
}

// The verdict on a valid op after `field` is given another value.
template <class Op, class Field>
absl::Status With(Op op, Field Op::* field, const std::type_identity_t<Field>& value) {
  EXPECT_EQ(op.Validate(), absl::OkStatus());
  op.*field = value;
  return op.Validate();
}

TEST(ValidationTest, AttentionNamesWhatDiffers) {
  using Op = AttentionOp;
  const Op op{Of({2, 3, 5, 8}), Of({2, 3, 7, 8}), Of({2, 3, 7, 8})};
  EXPECT_TRUE(Rejects(With(op, &Op::q, Of({3, 5, 8})), "q has shape [3, 5, 8]"));
  EXPECT_TRUE(Rejects(With(op, &Op::k, Of({})), "k has shape []"));
  EXPECT_TRUE(Rejects(With(op, &Op::k, Of({1, 3, 7, 8})), "batch size 1 but q has 2"));
  EXPECT_TRUE(Rejects(With(op, &Op::k, Of({2, 4, 7, 8})), "head count 4 but q has 3"));
  EXPECT_TRUE(Rejects(With(op, &Op::k, Of({2, 3, 7, 9})), "head_dim 9 but q has 8"));
  EXPECT_TRUE(Rejects(With(op, &Op::v, Of({2, 3, 6, 8})), "v has shape [2, 3, 6, 8]"));
  EXPECT_TRUE(Rejects(With(op, &Op::v, Of({2, 3, 7, 8}, DType::kF16)), "F32, F32 and F16"));
  EXPECT_TRUE(Rejects(With(op, &Op::layout, AttentionLayout::kBshd), "head count 7 but q has 5"));
  EXPECT_TRUE(Rejects(With(op, &Op::scale, INFINITY), "scale is inf"));
}

TEST(ValidationTest, AttentionLimitsTheHeadSize) {
  auto op = [](int64_t dim) {
    const Tensor tensor = Of({1, 1, 1, dim});
    return AttentionOp{tensor, tensor, tensor};
  };
  EXPECT_TRUE(Rejects(op(0).Validate(), "from 1 to 512"));
  EXPECT_TRUE(Rejects(op(513).Validate(), "head_dim 513"));
  EXPECT_EQ(op(512).Validate(), absl::OkStatus());
  EXPECT_EQ(op(256).CheckSupport({.max_head_dim = 256}), absl::OkStatus());
  EXPECT_TRUE(absl::IsUnimplemented(op(257).CheckSupport({.max_head_dim = 256})));
}

TEST(ValidationTest, AttentionGroupsHeadsAndTakesAnotherValueSize) {
  using Op = AttentionOp;
  const Op op{Of({2, 6, 5, 8}), Of({2, 2, 7, 8}), Of({2, 2, 7, 3})};
  EXPECT_EQ(op.ResultShape().value(), Of({2, 6, 5, 3}).shape);
  EXPECT_TRUE(Rejects(With(op, &Op::k, Of({2, 0, 7, 8})), "k's must divide q's"));
  EXPECT_TRUE(Rejects(With(op, &Op::v, Of({2, 6, 7, 3})), "own head_dim = [2, 2, 7, 3]"));
  EXPECT_TRUE(Rejects(With(op, &Op::v, Of({})), "v has shape []"));
  EXPECT_TRUE(Rejects(With(op, &Op::v, Of({2, 2, 7, 513})), "v has head_dim 513"));
  const Op wide{Of({1, 1, 1, 1}), Of({1, 1, 1, 1}), Of({1, 1, 1, 512})};
  EXPECT_TRUE(Rejects(With(wide, &Op::q, Of({1, 1, int64_t{1} << 40, 1})), "the result"));
}

TEST(ValidationTest, AttentionsMaskMustBroadcast) {
  const AttentionOp op{Of({2, 3, 5, 8}), Of({2, 1, 7, 8}), Of({2, 1, 7, 8})};
  auto with_mask = [&](absl::Span<const int64_t> sizes) {
    return With(op, &AttentionOp::mask, AttentionMask{Of(sizes).shape});
  };
  EXPECT_EQ(with_mask({3, 1, 7}), absl::OkStatus());
  EXPECT_TRUE(Rejects(with_mask({2, 7}), "[batch, heads, queries, keys] = [2, 3, 5, 7]"));
  EXPECT_TRUE(Rejects(with_mask({0}), "mask has shape [0]"));
  EXPECT_TRUE(Rejects(with_mask({1, 2, 3, 5, 7}), "mask has shape [1, 2, 3, 5, 7]"));
}

TEST(ValidationTest, AttentionNamesTheSequence) {
  using Op = AttentionOp;
  const Op op{.q = Of({9, 2, 8}),
              .k = Of({7, 2, 8}),
              .v = Of({7, 2, 8}),
              .sequences = {{0, 4, 4, 9}, {0, 4, 6, 7}}};
  auto rejects = [&](const SequenceBounds& bounds, std::string_view words) {
    EXPECT_TRUE(Rejects(With(op, &Op::sequences, bounds), words));
  };
  rejects({{1, 9}, {0, 7}}, "seq_offsets starts sequence 0 at 1");
  rejects({{0, 5, 4, 9}, {0, 1, 2, 7}}, "seq_offsets ends sequence 1 at 4; it must end from 5");
  rejects({{0, 5, 6, 9}, {0, 1, 2, 8}}, "key_offsets ends sequence 2 at 8");
  rejects({{0, 5, 9}}, "seq_offsets ends sequence 1 at 9; it must end from 5, its start, to 7");
  rejects({{0, 8}, {0, 7}}, "seq_offsets ends at 8; it must end at 9");
  rejects({{0, 9}, {0, 3, 7}}, "key_offsets has 3 entries but seq_offsets has 2");
  rejects({{0, 5, 9}, {0, 3, 7}, {3}}, "key_lengths has 1 entries; it must have 2");
  rejects({{0, 5, 9}, {0, 3, 7}, {3, 5}}, "sequence 1 5 keys; it must be from 0 to 4");
  rejects({{0, 5, 9}, {0, 3, 7}, {-1, 4}}, "sequence 0 -1 keys");
  rejects({}, "q has shape [9, 2, 8]");
  EXPECT_TRUE(Rejects(With(op, &Op::q, Of({1, 9, 2, 8})), "since there are seq_offsets"));
  EXPECT_TRUE(Rejects(With(op, &Op::equal_lengths, true), "sequence 1 has 0 queries and 2 keys"));
  EXPECT_TRUE(
      Rejects(With(op, &Op::mask, AttentionMask{Of({5}).shape}), "a jagged batch takes no mask"));
}

TEST(ValidationTest, HstuNamesTheSequenceOrTheField) {
  using Op = HstuAttentionOp;
  const Op op{Of({9, 2, 8}), Of({9, 2, 8}), Of({9, 2, 4}), {0, 5, 5, 9}, {1, 0, 2}, 6};
  EXPECT_TRUE(Rejects(With(op, &Op::seq_offsets, {0, 5, 4, 9}), "ends sequence 1 at 4"));
  EXPECT_TRUE(Rejects(With(op, &Op::seq_offsets, {0, 5, 5, 10}), "ends sequence 2 at 10"));
  EXPECT_TRUE(
      Rejects(With(op, &Op::max_seq_len, 4), "sequence 0 has 5 tokens but max_seq_len is 4"));
  EXPECT_TRUE(Rejects(With(op, &Op::num_targets, {1, 0, 5}),
                      "sequence 2 has 4 tokens but num_targets is 5"));
  EXPECT_TRUE(Rejects(With(op, &Op::num_targets, {-1, 0, 0}), "num_targets is -1"));
  EXPECT_TRUE(
      Rejects(With(op, &Op::num_targets, {1, 0}), "num_targets has 2 entries; it must have 3"));
  EXPECT_TRUE(Rejects(With(op, &Op::mask, {.contextual_seq_len = 3}),
                      "sequence 2 has 4 tokens but contextual"));
  EXPECT_TRUE(Rejects(With(op, &Op::mask, {.max_attn_len = -1}), "max_attn_len is -1"));
  EXPECT_TRUE(Rejects(With(op, &Op::q, Of({4, 2, 8})), "equally many for each of 3 sequences"));
  EXPECT_TRUE(Rejects(With(op, &Op::q, Of({3, 2, 8})),
                      "sequence 1 has 0 tokens but its number of queries is 1"));
  EXPECT_TRUE(Rejects(With(op, &Op::alpha, NAN), "alpha is nan"));
  EXPECT_TRUE(Rejects(With(op, &Op::attn_scale, Of({3})), "one for each query = [9]"));
  EXPECT_TRUE(Rejects(With(op, &Op::bias, Of({6, 4})), "= [3, 2, 6, 5]"));

  const Op batched{Of({3, 5, 2, 8}), Of({3, 5, 2, 8}), Of({3, 5, 2, 8}), {}, {}, 5};
  Op cached = batched;
  cached.q = Of({3, 2, 2, 8});
  EXPECT_TRUE(Rejects(With(cached, &Op::bias, Of({5, 5})), "= [3, 2, 2, 5]"));
  EXPECT_TRUE(Rejects(With(batched, &Op::max_seq_len, 4), "sequence 0 has 5 tokens"));
  EXPECT_TRUE(Rejects(With(batched, &Op::num_targets, {0, 6, 0}), "sequence 1 has 5 tokens"));
}

TEST(ValidationTest, LinearNeedsMatchingInputsAndASoundResult) {
  const LinearOp op{Of({4, 128}), {4096, 128}};
  EXPECT_TRUE(Rejects(With(op, &LinearOp::x, Of({4, 256})), "its last size must be 128"));
  EXPECT_TRUE(Rejects(With(op, &LinearOp::x, Of({})), "x has shape []"));
  EXPECT_TRUE(Rejects(With(op, &LinearOp::x, Of({int64_t{1} << 30, 128})), "the result"));
}

TEST(ValidationTest, SingleBlocksNamesTheField) {
  using Op = SingleBlocksOp;
  const SingleBlock block{{1408, 384}, {384, 512}, Of({128}), Of({128})};
  const Op op{Of({5, 384}), {block}, Of({384}), Of({384}), Of({384}), Of({5, 64}), Of({5, 64}), 3};
  EXPECT_TRUE(Rejects(With(op, &Op::h, Of({384})), "[tokens, width]"));
  EXPECT_TRUE(Rejects(With(op, &Op::h, Of({5, 300})), "multiple of 128"));
  for (const int num_heads : {0, -3, 5}) {
    EXPECT_TRUE(Rejects(With(op, &Op::num_heads, num_heads), "divide h's width, 384"));
  }
  EXPECT_TRUE(Rejects(With(op, &Op::num_heads, 1), "head_dim 384"));
  EXPECT_TRUE(Rejects(With(op, &Op::num_heads, 128), "head_dim 3"));
  for (const float eps : {0.0F, -1.0F, NAN})
    EXPECT_TRUE(Rejects(With(op, &Op::eps, eps), "eps is"));
  EXPECT_TRUE(Rejects(With(op, &Op::shift, Of({383})), "shift has shape [383]"));
  EXPECT_TRUE(Rejects(With(op, &Op::scale, Of({1, 384})), "scale has shape [1, 384]"));
  EXPECT_TRUE(Rejects(With(op, &Op::gate, Of({})), "gate has shape []"));
  EXPECT_TRUE(Rejects(With(op, &Op::cos, Of({5, 128})), "[tokens, head_dim / 2] = [5, 64]"));
  EXPECT_TRUE(Rejects(With(op, &Op::sin, Of({4, 64})), "sin has shape [4, 64]"));

  auto with_second = [&]<class Field>(Field SingleBlock::* field, const Field& value) {
    SingleBlock second = block;
    second.*field = value;
    return With(op, &Op::blocks, {block, second});
  };
  EXPECT_TRUE(Rejects(with_second(&SingleBlock::proj, Weight{1280, 384}), "blocks[1].proj"));
  EXPECT_TRUE(Rejects(with_second(&SingleBlock::out, Weight{384, 384}), "blocks[1].out"));
  EXPECT_TRUE(Rejects(with_second(&SingleBlock::norm_q, Of({64})), "blocks[1].norm_q"));
  EXPECT_TRUE(Rejects(with_second(&SingleBlock::norm_k, Of({64})), "blocks[1].norm_k"));
}

}  // namespace
}  // namespace ternd::test
