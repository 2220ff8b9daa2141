// A real server, through the C++ client.

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/cpp/client.h"
#include "tests/reference/error.h"
#include "tests/reference/reference.h"
#include "tests/reference/synthetic.h"
#include "tests/server/matchers.h"
#include "tests/server/server_process.h"

namespace ternd::client {
namespace {

using enum absl::StatusCode;
using reference::HostTensor;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

constexpr std::string_view kFormat = "tq2_0_g128";
constexpr CallOptions kFast{.precision = Precision::kFast};

// The client's enumerators start at 1 and the kernels' at 0, in the same order.
template <class To, class From>
To Shifted(From value, int by) {
  return static_cast<To>(static_cast<int>(value) + by);
}

Tensor Send(const HostTensor& tensor) {
  return {Shifted<DType>(tensor.dtype, 1), tensor.shape, tensor.Bytes()};
}

HostTensor Receive(const Tensor& tensor) {
  return HostTensor::FromBytes(
      {Shifted<ternd::DType>(tensor.dtype, -1), Shape::Make("output", tensor.shape).value()},
      tensor.data);
}

Tensor Filled(std::vector<int64_t> shape, float value = 0) {
  const int64_t count = Shape::Make("shape", shape).value().elements();
  return Tensor::F32(std::move(shape), std::vector<float>(count, value));
}

// Blocks whose codes are all `codes` and whose scales are all `scale_f16`.
absl::Cord UniformBlocks(int64_t count, uint8_t codes, uint16_t scale_f16 = 0x3c00) {
  TernaryBlock block{.scale_f16 = scale_f16};
  std::ranges::fill(block.codes, codes);
  return ToCord(std::vector(count, block));
}

struct Stack {
  Tensor h;
  std::vector<SingleBlock> blocks;
  SingleBlocksArgs args;
};

class EndToEnd : public testing::Test {
 protected:
  explicit EndToEnd(const std::vector<std::string>& flags = {}) : server_(flags) {}

  Weight Upload(const HostWeight& weight) {
    const absl::Span<const uint8_t> bytes = weight.bytes();
    const absl::Cord data = ToCord(std::vector(bytes.begin(), bytes.end()));
    return client_.UploadWeight(data, kFormat, {weight.type().rows(), weight.type().columns()})
        .value();
  }

  Stack Upload(const reference::StackInputs& in) {
    Stack stack{.h = Send(in.h),
                .args = {Send(in.shift), Send(in.scale), Send(in.gate), Send(in.cos), Send(in.sin),
                         static_cast<int>(in.num_heads), in.eps}};
    for (const reference::Block& block : in.blocks) {
      stack.blocks.push_back(
          {Upload(*block.proj), Upload(*block.out), Send(block.norm_q), Send(block.norm_k)});
    }
    return stack;
  }

  // Of width 256, in 2 heads.
  reference::StackInputs RandomStack(int64_t tokens, int64_t blocks) {
    return reference::RandomStack(
        random_, {.tokens = tokens, .num_heads = 2, .mlp_width = 768, .blocks = blocks});
  }

  absl::StatusOr<Result> Run(const Stack& stack, const CallOptions& options = {}) {
    return client_.DitSingleBlocks(stack.h, stack.blocks, stack.args, options);
  }

  reference::Random random_{1};
  ServerProcess server_;
  Client client_{server_.address()};
};

TEST_F(EndToEnd, BlocksMatchTheReferenceInBothPrecisions) {
  const reference::StackInputs inputs = RandomStack(513, 2);
  const std::vector<double> expected = reference::SingleBlocks(inputs);
  const Stack stack = Upload(inputs);
  for (const Precision precision : {Precision::kAccurate, Precision::kFast}) {
    const Result result = Run(stack, {.precision = precision}).value();
    EXPECT_EQ(result.device, server_.device());
    // A device may find accurate quicker, and is then held to its bound.
    EXPECT_EQ(result.precision, client_.ListWeights().value().at(0).copies.back().precision);
    EXPECT_GT(result.times.compute, absl::ZeroDuration());
    EXPECT_LT(reference::MeasureUpdateError(Receive(result.output), expected, inputs.h).whole,
              reference::kTwentyBlocksBound.For(Shifted<ternd::Precision>(result.precision, -1)));
  }
}

TEST_F(EndToEnd, AttentionMatchesTheReferenceInEveryTypeAndLayout) {
  for (const auto dtype : {ternd::DType::kF32, ternd::DType::kF16, ternd::DType::kBF16}) {
    for (const AttentionLayout layout : {AttentionLayout::kBhsd, AttentionLayout::kBshd}) {
      auto draw = [&] { return reference::NormalTensor(random_, {2, 3, 63, 64}).As(dtype); };
      const reference::AttentionInputs in{draw(), draw(), draw(), layout, 0.1F};
      const Result result =
          client_.Attention(Send(in.q), Send(in.k), Send(in.v), {Shifted<Layout>(layout, 1), 0.1F})
              .value();
      const HostTensor output = Receive(result.output);
      EXPECT_EQ(output.dtype, dtype);
      EXPECT_EQ(output.shape, in.q.shape);
      EXPECT_LT(reference::MeasureError(output, reference::Attention(in)).whole,
                reference::AttentionBound(dtype).accurate);
    }
  }
}

TEST_F(EndToEnd, AttentionsOptionsChooseTheVisibleKeys) {
  // All scores are equal, so each query gets the mean of the values that it sees.
  auto expect_means = [&](const std::vector<int64_t>& shape, const AttentionArgs& args,
                          const std::vector<float>& means) {
    const Tensor zeros = Filled(shape);
    const Result result =
        client_.Attention(zeros, zeros, Tensor::F32(shape, {2, 4, 12}), args).value();
    EXPECT_THAT(result.output.ToVector<float>(), testing::Pointwise(testing::FloatEq(), means));
    EXPECT_EQ(result.device, server_.device());
  };
  expect_means({1, 1, 3, 1}, {.causal = Causal::kSquare}, {2, 3, 6});
  expect_means({1, 1, 3, 1}, {.causal = Causal::kTopLeft, .key_lengths = {2}}, {2, 3, 3});
  expect_means({1, 1, 3, 1}, {.causal = Causal::kBottomRight, .key_lengths = {2}}, {0, 2, 3});
  expect_means({1, 1, 3, 1}, {.mask = Tensor::Bool({3}, {1, 0, 1})}, {7, 7, 7});
  expect_means({3, 1, 1}, {.seq_offsets = {0, 2, 3}, .key_offsets = {0, 1, 3}}, {2, 2, 8});
}

TEST_F(EndToEnd, HstuMatchesTheReference) {
  auto draw = [&](std::vector<int64_t> shape) {
    return reference::NormalTensor(random_, std::move(shape));
  };
  const reference::HstuInputs in{draw({50, 2, 16}),
                                 draw({50, 2, 16}),
                                 draw({50, 2, 8}),
                                 {0, 30, 50},
                                 {4, 1},
                                 32,
                                 {false, 2, 3, 5},
                                 0.5F,
                                 draw({50}),
                                 draw({32, 32})};
  const HstuAttentionArgs args{
      in.seq_offsets, 32, in.alpha, false, in.num_targets, 2, 3, 5, Send(*in.attn_scale),
      Send(*in.bias)};
  const Result result = client_.HstuAttention(Send(in.q), Send(in.k), Send(in.v), args).value();
  EXPECT_EQ(result.device, server_.device());
  EXPECT_LT(reference::MeasureError(Receive(result.output), reference::HstuAttention(in)).whole,
            reference::AttentionBound(in.q.dtype).accurate);
}

TEST_F(EndToEnd, BlocksOfFewTokensStayAccurate) {
  EXPECT_EQ(Run(Upload(RandomStack(383, 1)), kFast).value().precision, Precision::kAccurate);
}

TEST_F(EndToEnd, CallsAreAccurateUnlessTheyAskForFast) {
  const Tensor q = Filled({1, 1, 2048, 128});
  EXPECT_EQ(client_.Attention(q, q, q).value().precision, Precision::kAccurate);
  EXPECT_EQ(client_.Attention(q, q, q, {}, kFast).value().precision, Precision::kFast);
}

TEST_F(EndToEnd, LinearMatchesTheReferenceWithAWeightOfSeveralPieces) {
  const auto weight = reference::RandomWeight(random_, 5000, 2048);  // 2.7 MB.
  const HostTensor x = reference::NormalTensor(random_, {2, 3, 2048}).As(ternd::DType::kF16);
  const Result y = client_.Linear(Send(x), Upload(*weight), {.out_dtype = DType::kF32}).value();
  EXPECT_EQ(y.output.dtype, DType::kF32);
  EXPECT_THAT(y.output.shape, ElementsAre(2, 3, 5000));
  EXPECT_LT(reference::MeasureError(Receive(y.output), reference::Linear(x, *weight)).whole,
            reference::LinearBound(x.dtype).accurate);
}

TEST_F(EndToEnd, CodeThreeMeansZero) {
  const Weight weight =
      client_.UploadWeight(UniformBlocks(2, 0b11111110), kFormat, {2, 128}).value();
  const Result y = client_.Linear(Filled({128}, 1), weight).value();
  EXPECT_THAT(y.output.ToVector<float>(), ElementsAre(FloatNear(32, 0.1), FloatNear(32, 0.1)));
}

TEST_F(EndToEnd, ZeroTokensReturnTheInput) {
  EXPECT_THAT(Run(Upload(RandomStack(0, 1))).value().output.shape, ElementsAre(0, 256));
}

TEST_F(EndToEnd, ZeroBlocksReturnTheInputEvenBeyondGrpcsDefaultMessageSize) {
  const Stack stack = Upload(RandomStack(6000, 0));
  EXPECT_TRUE(Run(stack).value().output.data == stack.h.data);
}

TEST_F(EndToEnd, BadBlocksAreRefusedByNameAndChangeNothing) {
  const Stack good = Upload(RandomStack(5, 2));
  const absl::Cord before = Run(good).value().output.data;
  auto refuses = [&](const std::string& words, const std::function<void(Stack&)>& spoil,
                     absl::StatusCode code = kInvalidArgument) {
    Stack bad = good;
    spoil(bad);
    EXPECT_THAT(Run(bad), FailsWith(code, words));
    EXPECT_TRUE(Run(good).value().output.data == before) << "after: " << words;
  };
  refuses("h.data has 5119 bytes; shape [5, 256] in F32 takes 5120",
          [](Stack& s) { s.h.data.RemoveSuffix(1); });
  refuses("h has shape [4294967296, 4294967296]; the product",
          [](Stack& s) { s.h = {.shape = {int64_t{1} << 32, int64_t{1} << 32}}; });
  refuses("h has shape [-5, -256]", [](Stack& s) { s.h.shape = {-5, -256}; });
  refuses("h has 9 axes", [](Stack& s) { s.h.shape.resize(9, 1); });
  refuses("h has width 64", [](Stack& s) { s.h.shape = {20, 64}; });
  refuses("gate.dtype is 9", [](Stack& s) { s.args.gate.dtype = DType{9}; });
  refuses("cos has shape [4, 64]", [](Stack& s) { s.args.cos = Filled({4, 64}); });
  refuses("num_heads is 0", [](Stack& s) { s.args.num_heads = 0; });
  refuses("eps is nan", [](Stack& s) { s.args.eps = NAN; });
  refuses("blocks[1].norm_k has shape [64]", [](Stack& s) { s.blocks[1].norm_k = Filled({64}); });
  refuses("blocks[1].proj has shape", [](Stack& s) { s.blocks[1].proj = s.blocks[1].out; });
  refuses("blocks has 1025 entries", [](Stack& s) { s.blocks.resize(1025); });
  refuses(
      R"(blocks[1].out: no weight has the handle "w-0")",
      [](Stack& s) { s.blocks[1].out.handle = "w-0"; }, kNotFound);
  EXPECT_EQ(client_.ListWeights().value().size(), 4);
}

TEST_F(EndToEnd, BadAttentionAndOptionsAreRefusedByName) {
  const Tensor q = Filled({1, 2, 3, 64});
  const Tensor three_heads = Filled({1, 3, 3, 64});
  EXPECT_THAT(client_.Attention(q, three_heads, three_heads),
              FailsWith(kInvalidArgument, "k has head count 3 but q has 2"));
  EXPECT_THAT(client_.Attention(q, q, q, {.causal = Causal{7}}),
              FailsWith(kInvalidArgument, "causal is 7"));
  EXPECT_THAT(client_.Attention(q, q, q, {.mask = Filled({3})}),
              FailsWith(kInvalidArgument, "mask.dtype is 1; it must be DATA_TYPE_BOOL"));
  EXPECT_THAT(client_.Attention(q, q, q, {.mask = Tensor::Bool({3}, {1, 1})}),
              FailsWith(kInvalidArgument, "mask.data has 2 bytes; shape [3] in BOOL takes 3"));
  EXPECT_THAT(client_.Attention(Tensor::Bool({1}, {1}), q, q),
              FailsWith(kInvalidArgument, "q.dtype is 4"));
  EXPECT_THAT(client_.Attention(q, q, q, {.layout = Layout{7}}),
              FailsWith(kInvalidArgument, "layout is 7"));
  EXPECT_THAT(client_.Attention(q, q, q, {}, {.precision = Precision{7}}),
              FailsWith(kInvalidArgument, "options.precision is 7"));
  EXPECT_THAT(client_.Attention(q, q, q, {}, {.out_dtype = DType{7}}),
              FailsWith(kInvalidArgument, "options.out_dtype is 7"));
  EXPECT_THAT(client_.Attention(q, q, q, {}, {.timeout = absl::Seconds(-1)}),
              FailsWith(kDeadlineExceeded));
}

TEST_F(EndToEnd, AttentionOfMoreThanTwoToThe31ElementsIsRefused) {
  const Tensor q = Filled({1, 1, (1 << 22) + 1, 1});
  EXPECT_THAT(client_.Attention(q, Filled({1, 1, 1, 1}), Filled({1, 1, 1, 512})),
              FailsWith(kInvalidArgument, "the result, [1, 1, 4194305, 512] in F32"));
}

TEST_F(EndToEnd, BadUploadsAreRefusedAndStoreNothing) {
  const absl::Cord two = UniformBlocks(2, 0x55);
  auto refusal = [](const std::string& words) { return FailsWith(kInvalidArgument, words); };
  EXPECT_THAT(client_.UploadWeight(two, kFormat, {3, 128}), refusal("has 68 bytes"));
  EXPECT_THAT(client_.UploadWeight(two, kFormat, {1, 128}), refusal("takes 34"));
  EXPECT_THAT(client_.UploadWeight(UniformBlocks(100'000, 0x55), kFormat, {1, 128}),
              refusal("has 3400000 bytes"));
  EXPECT_THAT(client_.UploadWeight({}, kFormat, {1, 128}), refusal("has 0 bytes"));
  EXPECT_THAT(client_.UploadWeight(two, kFormat, {2, 100}), refusal("multiple of 128"));
  EXPECT_THAT(client_.UploadWeight(two, kFormat, {int64_t{1} << 62, 128}), refusal("product"));
  EXPECT_THAT(client_.UploadWeight(two, "q9", {2, 128}), refusal(R"(format is "q9")"));
  EXPECT_THAT(client_.UploadWeight(UniformBlocks(2, 0x55, 0x7c00), kFormat, {2, 128}),
              refusal("row 0, group 0 is infinite"));
  EXPECT_EQ(client_.GetServerInfo().value().host_weights.used_bytes, 0);
}

TEST_F(EndToEnd, ResultBeyondTheMessageLimitIsRefusedBeforeItIsComputed) {
  const Weight weight =
      client_.UploadWeight(UniformBlocks(1 << 17, 0x55), kFormat, {1 << 17, 128}).value();
  EXPECT_THAT(client_.Linear(Filled({4096, 128}), weight),
              FailsWith(kInvalidArgument, "would take 2147483648 bytes"));
  EXPECT_THAT(client_.ListWeights().value().front().copies, IsEmpty());
}

TEST_F(EndToEnd, RequestBeyondTheMessageLimitIsRefusedLikeAnyOversizedOne) {
  Tensor x = Filled({1 << 18});
  while (x.data.size() < size_t{1} << 31) x.data.Append(absl::Cord(x.data));  // Shares the bytes.
  EXPECT_THAT(client_.Linear(x, {}), FailsWith(kResourceExhausted, "a message holds at most"));
}

TEST_F(EndToEnd, NewClientDoesNotInheritAnothersFailureToConnect) {
  ASSERT_EQ(server_.Stop(), 0);
  const Client early(server_.address());
  ASSERT_THAT(early.GetServerInfo(), FailsWith(kUnavailable));
  const ServerProcess restarted({"--listen=" + server_.address()});
  EXPECT_THAT(Client(server_.address()).GetServerInfo(), IsOk());
}

TEST_F(EndToEnd, ResultTooLargeForF16IsOutOfRangeAndTheNextCallIsRight) {
  const Weight ones = client_.UploadWeight(UniformBlocks(1, 0xaa), kFormat, {1, 128}).value();
  constexpr CallOptions kToF16{.out_dtype = DType::kF16};
  EXPECT_THAT(client_.Linear(Filled({128}, 1024), ones, kToF16), FailsWith(kOutOfRange, "65504"));
  EXPECT_THAT(Receive(client_.Linear(Filled({128}, 1), ones, kToF16).value().output).values,
              ElementsAre(128));
}

TEST_F(EndToEnd, ReleaseTakesAWeightFromNoOtherHolder) {
  const auto host = reference::RandomWeight(random_, 3, 128);
  const Weight mine = Upload(*host);
  const Weight theirs = Upload(*host);
  ASSERT_THAT(client_.Release(mine), IsOk());
  EXPECT_THAT(client_.Release(mine), FailsWith(kNotFound));
  EXPECT_THAT(client_.Linear(Filled({128}), theirs), IsOk());

  const StoredWeight listed = client_.ListWeights().value().at(0);
  EXPECT_EQ(listed.handle, mine.handle);
  EXPECT_EQ(listed.format, kFormat);
  EXPECT_THAT(listed.shape, ElementsAre(3, 128));
  EXPECT_EQ(listed.hold_count, 1);
  EXPECT_EQ(listed.copies.at(0).device, server_.device());

  ASSERT_THAT(client_.Release(theirs), IsOk());
  EXPECT_THAT(client_.Linear(Filled({128}), theirs), FailsWith(kNotFound));
  EXPECT_EQ(client_.GetServerInfo().value().devices.at(0).resident_weights.used_bytes, 0);
}

TEST_F(EndToEnd, ConcurrentCallersGetTheBitsThatTheyWouldGetAlone) {
  std::vector<std::function<void()>> jobs;
  for (const int64_t tokens : {1, 63, 200}) {
    const Stack stack = Upload(RandomStack(tokens, 2));
    for (const CallOptions& options : {CallOptions{}, kFast}) {
      jobs.emplace_back([=, this, alone = Run(stack, options).value().output.data] {
        for (int i = 0; i < 8; ++i) EXPECT_TRUE(Run(stack, options).value().output.data == alone);
      });
    }
  }
  const std::vector<std::jthread> callers(jobs.begin(), jobs.end());
}

TEST_F(EndToEnd, MetricsCountCallsStagesAndWeights) {
  const Weight weight = Upload(*reference::RandomWeight(random_, 3, 128));
  for (int i = 0; i < 2; ++i) ASSERT_THAT(client_.Linear(Filled({128}), weight), IsOk());
  ASSERT_THAT(client_.Linear(Filled({128}), {}), FailsWith(kNotFound));

  auto metric = [&](std::string_view series) {
    return server_.Metric(absl::StrReplaceAll(series, {{"$device", server_.device()}}));
  };
  EXPECT_EQ(metric(R"(ternd_calls_total{code="OK",device="$device",method="Linear"})"), 2);
  EXPECT_EQ(metric(R"(ternd_calls_total{code="NOT_FOUND",device="none",method="Linear"})"), 1);
  EXPECT_EQ(
      metric(
          R"(ternd_stage_duration_seconds_count{device="$device",method="Linear",stage="compute"})"),
      2);
  EXPECT_EQ(metric("ternd_store_bytes"), 102);
  EXPECT_EQ(metric(R"(ternd_resident_hits_total{device="$device"})"), 1);
  EXPECT_EQ(metric(R"(ternd_resident_misses_total{device="$device"})"), 1);
  EXPECT_EQ(metric(R"(ternd_queue_depth{device="$device"})"), 0);
  EXPECT_GT(metric(R"(ternd_device_memory_free_bytes{device="$device"})"), 0);
}

TEST_F(EndToEnd, ClientStringsReachTheLogOnlyEscaped) {
  EXPECT_THAT(client_.Linear(Filled({128}), {.handle = "\nforged"}), FailsWith(kNotFound));
  EXPECT_EQ(server_.Stop(), 0);
  EXPECT_THAT(server_.log(), HasSubstr("nforged"));
  EXPECT_THAT(server_.log(), Not(HasSubstr("\nforged")));
}

class SmallBudgets : public EndToEnd {
 protected:
  SmallBudgets()
      : EndToEnd({"--store_budget=1MiB", "--gpu_budget=0", "--max_request_size=64KiB"}) {}
};

TEST_F(SmallBudgets, CallThatNoGpuCanTakeRunsOnTheCpuAndSaysWhy) {
  const bool has_gpu = server_.device() != "cpu";
  const Result y =
      client_.Linear(Filled({128}), Upload(*reference::RandomWeight(random_, 3, 128))).value();
  EXPECT_EQ(y.device, "cpu");
  EXPECT_EQ(y.fallback, has_gpu ? FallbackReason::kWeightsTooLarge : FallbackReason::kNoGpu);
  EXPECT_THAT(y.fallback_detail, Not(IsEmpty()));
  EXPECT_EQ(server_.Metric(absl::StrFormat(
                R"(ternd_fallbacks_total{device="cpu",method="Linear",reason="%s"})",
                has_gpu ? "weights_too_large" : "no_gpu")),
            1);
}

TEST_F(SmallBudgets, OversizedUploadsAndRequestsAreRefused) {
  EXPECT_THAT(client_.UploadWeight({}, kFormat, {1 << 22, 1 << 17}),
              FailsWith(kResourceExhausted, "whole budget is 1048576"));
  EXPECT_THAT(client_.Linear(Filled({128, 128}), {}), FailsWith(kResourceExhausted, "65536"));
}

}  // namespace
}  // namespace ternd::client
