#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/status/status_macros.h"
#include "kernels/ops/noise.h"
#include "server/models/diffusion.h"
#include "server/models/double_blocks.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/flux_reference.h"

namespace ternd::test {
namespace {

using reference::NormalTensor;

constexpr reference::Bound kForwardBound{0.015, 0.06};

constexpr TransformerConfig kSmall{.width = 384,
                                   .mlp_width = 640,
                                   .head_dim = 128,
                                   .latent_channels = 128,
                                   .text_channels = 640,
                                   .time_channels = 256,
                                   .double_blocks = 2,
                                   .single_blocks = 2,
                                   .rope_axes = {32, 32, 32, 32}};

std::vector<double> Doubles(const HostTensor& x) { return {x.values.begin(), x.values.end()}; }

absl::Status PlaceWeights(Runner& runner, const FluxModel& model,
                          const std::vector<Transformer::WeightSlot>& slots) {
  for (const auto& slot : slots) {
    ABSL_RETURN_IF_ERROR(runner.Place(model.weights.at(slot.name), *slot.weight));
  }
  return absl::OkStatus();
}

class DoubleBlocksTest : public KernelTest {
 protected:
  DoubleStackInputs Make(int64_t text_tokens, int64_t image_tokens,
                         TransformerConfig config = kSmall, int64_t blocks = 1,
                         reference::Family family = reference::Family::kPlain) {
    config.double_blocks = blocks;
    config.single_blocks = 0;
    const StackInputs stream = reference::RandomStack(
        random_, {text_tokens + image_tokens, config.num_heads(), config.head_dim, 128, 0}, family);
    auto modulation = [&] {
      HostTensor vectors = NormalTensor(random_, {6, config.width}, 0, 0.3F);
      for (const int gate : {2, 5}) {
        std::ranges::transform(stream.gate.values, &vectors.values[gate * config.width],
                               [&](float value) { return value * (1 + 0.3F * random_.Normal()); });
      }
      return vectors;
    };
    return {RandomBlocks(random_, config),
            stream.h,
            text_tokens,
            modulation(),
            modulation(),
            stream.cos,
            stream.sin};
  }

  absl::StatusOr<HostTensor> Run(const DoubleStackInputs& in) {
    ABSL_RETURN_IF_ERROR(runner().Begin());
    Transformer parts(in.model.config);
    ABSL_RETURN_IF_ERROR(PlaceWeights(runner(), in.model, parts.BlockWeights()));
    for (const auto& [name, tensor] : parts.Norms()) {
      ABSL_RETURN_IF_ERROR(runner().Place(in.model.norms.at(name), *tensor));
    }
    DoubleBlocksOp op;
    op.text_tokens = in.text_tokens;
    op.blocks = parts.double_blocks;
    op.num_heads = parts.config.num_heads();
    op.eps = parts.config.eps;
    ABSL_RETURN_IF_ERROR(runner().Place(in.h, op.h));
    ABSL_RETURN_IF_ERROR(runner().Place(in.text_modulation, op.text_modulation));
    ABSL_RETURN_IF_ERROR(runner().Place(in.image_modulation, op.image_modulation));
    ABSL_RETURN_IF_ERROR(runner().Place(in.cos, op.cos));
    ABSL_RETURN_IF_ERROR(runner().Place(in.sin, op.sin));
    op.ChoosePrecision(device(), precision());  // For the attention; the weights' is forced.
    return runner().Finish(op);
  }

  void ExpectWithinBounds(const DoubleStackInputs& in) {
    const absl::StatusOr<HostTensor> result = Run(in);
    ASSERT_TRUE(result.ok()) << result.status();
    const auto error =
        reference::MeasureUpdateError(*result, Doubles(ReferenceDoubleBlocks(in)), in.h);
    const bool one = in.model.config.double_blocks == 1;
    EXPECT_TRUE(one ? error.whole <= reference::kOneBlockBound.For(precision()) &&
                          error.worst_row <= reference::kWorstTokenBound.For(precision())
                    : error.whole <= reference::kTwentyBlocksBound.For(precision()))
        << in.text_tokens << " of " << in.h.shape[0] << " tokens, head_dim "
        << in.model.config.head_dim << ": " << error;
  }
};

TEST_P(DoubleBlocksTest, TakesAnySplitOfTheTokens) {
  for (const auto& [text, image] :
       {std::pair{0, 70}, {70, 0}, {1, 129}, {17, 63}, {257, 1}, {130, 300}}) {
    ExpectWithinBounds(Make(text, image));
  }
}

TEST_P(DoubleBlocksTest, TakesAnyEvenHeadSize) {
  for (const int head_dim : {6, 32, 96, 192}) {
    TransformerConfig config = kSmall;
    config.head_dim = head_dim;
    ExpectWithinBounds(Make(21, 50, config));
  }
}

TEST_P(DoubleBlocksTest, TakesEveryType) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    DoubleStackInputs in = Make(20, 50);
    for (HostTensor* x : {&in.h, &in.text_modulation, &in.image_modulation, &in.cos, &in.sin}) {
      *x = x->As(dtype);
    }
    for (auto& [name, norm] : in.model.norms) norm = norm.As(dtype);
    ExpectWithinBounds(in);
  }
}

TEST_P(DoubleBlocksTest, EachBlockUsesItsOwnWeightsAndEps) {
  TransformerConfig config = kSmall;
  config.eps = 0.5F;
  ExpectWithinBounds(Make(30, 60, config, 3));
}

TEST_P(DoubleBlocksTest, IsWithinBoundsOnEveryFamily) {
  TransformerConfig config = kSmall;
  config.width = 1024;
  config.mlp_width = 3072;
  for (const reference::Family family : reference::kFamilies) {
    SCOPED_TRACE(Name(family));
    ExpectWithinBounds(Make(32, 97, config, 1, family));
  }
}

TERND_ON_EVERY_TARGET(DoubleBlocksTest);

class DenseWeightTest : public KernelTest {};

TEST_P(DenseWeightTest, IsAccurateInEveryTypeAndShape) {
  for (const DType of_weight : kDTypes) {
    for (const DType of_x : kDTypes) {
      for (const auto& [tokens, rows, columns] :
           {std::tuple{1, 1000, 128}, {4, 391, 640}, {70, 33, 1152}, {300, 130, 256}}) {
        const LinearInputs in{NormalTensor(random_, {tokens, columns}).As(of_x),
                              DenseWeight(NormalTensor(random_, {rows, columns}).As(of_weight))};
        const auto error = reference::MeasureError(Compute(in), ReferenceLinear(in.x, *in.weight));
        EXPECT_LE(error.whole, reference::LinearBound(of_x).accurate)
            << Describe(in) << " of " << Name(of_weight) << ": " << error;
      }
    }
  }
}

TERND_ON_EVERY_TARGET(DenseWeightTest);

class TransformerTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    Use(kSmall);
  }

  void Use(const TransformerConfig& config) {
    model_ = RandomModel(random_, config);
    prompt_ = {
        .text = NormalTensor(random_, {19, config.text_channels}), .height = 80, .width = 112};
    latents_ = NormalTensor(random_, {35, config.latent_channels});
  }

  absl::Status Place(TransformerOp& op) {
    ABSL_RETURN_IF_ERROR(runner().Begin());
    op.model = Transformer(model_.config);
    ABSL_RETURN_IF_ERROR(PlaceWeights(runner(), model_, op.model.Weights()));
    HostTensor norms{DType::kF32, {0, model_.config.head_dim}};
    for (const auto& slot : op.model.Norms()) {
      ++norms.shape[0];
      std::ranges::copy(model_.norms.at(slot.name).values, std::back_inserter(norms.values));
    }
    ABSL_RETURN_IF_ERROR(runner().Place(norms, op.model.norms));
    ABSL_RETURN_IF_ERROR(runner().Place(prompt_.text, op.text));
    for (const HostTensor& image : prompt_.references) {
      ABSL_RETURN_IF_ERROR(runner().Place(image, op.references.emplace_back()));
    }
    op.height = prompt_.height;
    op.width = prompt_.width;
    op.guidance = prompt_.guidance;
    op.ChoosePrecision(device(), precision());
    return absl::OkStatus();
  }

  absl::StatusOr<HostTensor> Forward(double sigma) {
    DitForwardOp op{.sigma = sigma};
    ABSL_RETURN_IF_ERROR(Place(op));
    ABSL_RETURN_IF_ERROR(runner().Place(latents_, op.latents));
    return runner().Finish(op);
  }

  absl::StatusOr<HostTensor> Denoise(DenoiseOp op, const HostTensor* noise = nullptr) {
    ABSL_RETURN_IF_ERROR(Place(op));
    if (noise != nullptr) {
      ABSL_RETURN_IF_ERROR(runner().Place(*noise, op.noise.emplace()));
    }
    return runner().Finish(op);
  }

  void ExpectForwardWithinBound(double sigma) {
    const absl::StatusOr<HostTensor> result = Forward(sigma);
    ASSERT_TRUE(result.ok()) << result.status();
    const HostTensor expected = ReferenceVelocity(model_, prompt_, latents_, sigma);
    EXPECT_EQ(result->shape, expected.shape);
    const auto error = reference::MeasureError(*result, Doubles(expected));
    EXPECT_LE(error.whole, kForwardBound.For(precision())) << "sigma " << sigma << ": " << error;
  }

  FluxModel model_;
  Prompt prompt_;
  HostTensor latents_;
};

TEST_P(TransformerTest, ForwardIsWithinBoundAtAnyNoiseLevelAndType) {
  for (const double sigma : {1.0, 0.7174966, 0.0}) ExpectForwardWithinBound(sigma);
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    latents_ = latents_.As(dtype);
    prompt_.text = prompt_.text.As(dtype);
    ExpectForwardWithinBound(0.5);
  }
}

TEST_P(TransformerTest, TakesReferencesAndGuidance) {
  TransformerConfig config = kSmall;
  config.has_guidance = true;
  Use(config);
  prompt_.references = {NormalTensor(random_, {3, 9, 128}),
                        NormalTensor(random_, {6, 2, 128}).As(DType::kBF16)};
  ExpectForwardWithinBound(0.9);
  prompt_.guidance = 3.5F;
  ExpectForwardWithinBound(0.9);
}

TEST_P(TransformerTest, TakesChannelsThatAreNoMultipleOf128) {
  TransformerConfig config = kSmall;
  config.latent_channels = 20;
  config.text_channels = 131;
  config.time_channels = 32;
  config.head_dim = 64;
  config.rope_axes = {4, 24, 20, 16};
  config.rope_theta = 100;
  Use(config);
  prompt_.references = {NormalTensor(random_, {2, 3, 20})};
  ExpectForwardWithinBound(0.3);
}

TEST_P(TransformerTest, DenoiseTakesEulerStepsAndReportsEach) {
  prompt_.references = {NormalTensor(random_, {2, 3, 128})};
  std::vector<std::pair<int64_t, int64_t>> reports;
  DenoiseOp op{.steps = 3};
  op.on_step = [&](int64_t done, int64_t steps) { reports.emplace_back(done, steps); };
  const HostTensor result = Denoise(op, &latents_).value();
  EXPECT_EQ(reports, (decltype(reports){{1, 3}, {2, 3}, {3, 3}}));

  HostTensor x = latents_;
  const std::vector<double> sigmas = Schedule(3, 35);
  for (int step = 0; step < 3; ++step) {
    const HostTensor velocity = ReferenceVelocity(model_, prompt_, x, sigmas[step]);
    for (size_t i = 0; i < x.values.size(); ++i) {
      x.values[i] += (sigmas[step + 1] - sigmas[step]) * velocity.values[i];
    }
  }
  const auto error = reference::MeasureUpdateError(result, Doubles(x), latents_);
  EXPECT_LE(error.whole, kForwardBound.For(precision())) << error;
}

TEST_P(TransformerTest, ASeedGivesTheSameNoiseOnEveryDevice) {
  constexpr uint64_t kSeed = 0x123456789abcdef0;
  // A step of size zero leaves the noise as it is.
  const HostTensor noise = Denoise({.sigmas = {1, 1}, .seed = kSeed}).value();
  for (uint32_t i = 0; i < 35 * 128; ++i) {
    ASSERT_NEAR(noise.values[i], NormalSample(kSeed, i % 128 * 35 + i / 128, 35 * 128), 2e-6) << i;
  }
  EXPECT_TRUE(SameBits(Denoise({.seed = kSeed}).value(), Denoise({}, &noise).value()));
}

TEST_P(TransformerTest, StopsBeforeTheNextBlockOnceAbandoned) {
  int asked = 0, steps_done = 0;
  DenoiseOp op;
  op.is_abandoned = [&] { return ++asked == 7; };
  op.on_step = [&](int64_t, int64_t) { ++steps_done; };
  EXPECT_TRUE(absl::IsCancelled(Denoise(op).status()));
  EXPECT_EQ(asked, 7);
  EXPECT_EQ(steps_done, 1);
  ExpectForwardWithinBound(1);
}

TERND_ON_EVERY_TARGET(TransformerTest);

TEST(SamplerTest, TheScheduleHasItsPublishedValues) {
  const std::vector<double> published = {1, 0.9580854, 0.8839818, 0.7174966, 0};
  const std::vector<double> sigmas = Schedule(4, 1024);
  ASSERT_EQ(sigmas.size(), published.size());
  for (size_t i = 0; i < sigmas.size(); ++i) EXPECT_NEAR(sigmas[i], published[i], 1e-7);
  EXPECT_NEAR(Schedule(4, 6400)[3], 0.6085884, 1e-7);
}

TEST(SamplerTest, TheGeneratorHasItsPublishedWords) {
  constexpr uint32_t kWords[] = {4146024105, 967050713, 2718843009, 1272950319};
  for (uint32_t i = 0; i < 4; ++i) EXPECT_EQ(RandomWord(0, i, 4), kWords[i]);
}

TEST(SamplerTest, InverseErfUndoesErfIntoTheTails) {
  for (int i = 0; i <= 2400; ++i) {
    const float x = 1 - std::exp2(-0.01F * static_cast<float>(i));
    const double y = InverseErf(x);
    const double slope = std::numbers::inv_sqrtpi * 2 * std::exp(-y * y);
    EXPECT_NEAR((std::erfc(y) - (1.0 - x)) / slope, 0, 1e-6 * y) << x;
    EXPECT_EQ(InverseErf(-x), -y);
  }
}

}  // namespace
}  // namespace ternd::test
