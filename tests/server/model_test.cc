// A model on a real server, through the C++ client. tests/parity checks what it computes.

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cpp/client.h"
#include "server/models/transformer.h"
#include "tests/reference/synthetic.h"
#include "tests/server/matchers.h"
#include "tests/server/server_process.h"

namespace ternd::client {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;
using testing::FloatNear;
using testing::IsEmpty;
using testing::Pointwise;

constexpr int64_t kWidth = 128;

// A safetensors file in F32, whose matrices are all ternary.
void WriteModel(const std::filesystem::path& path, reference::Random& random) {
  std::vector<std::string> entries;
  std::vector<float> values;
  auto add = [&](const std::string& name, const std::vector<int64_t>& shape, float size) {
    const size_t begin = values.size();
    for (int64_t i = 0; i < Shape::Make(name, shape)->elements(); ++i) {
      values.push_back(random.Normal() < 0 ? -size : size);
    }
    entries.push_back(absl::StrFormat(R"("%s":{"dtype":"F32","shape":[%s],"data_offsets":[%d,%d]})",
                                      name, absl::StrJoin(shape, ","), 4 * begin,
                                      4 * values.size()));
  };
  Transformer parts({kWidth, kWidth, kWidth, kWidth, kWidth, kWidth, 1, 1});
  for (const auto& slot : parts.Weights())
    add(slot.name + ".weight", {slot.rows, slot.columns}, .1);
  for (const auto& slot : parts.Norms()) add(slot.name + ".scale", {kWidth}, 1);
  const std::string header = absl::StrCat("{", absl::StrJoin(entries, ","), "}");
  std::ofstream(path) << ToCord(std::vector<uint64_t>{header.size()}) << header << ToCord(values);
}

class ModelCalls : public testing::Test {
 protected:
  ModelCalls() {
    WriteModel(testing::TempDir() + name_, random_);
    model_ = client_.LoadModel(name_).value();
  }
  ~ModelCalls() override { std::filesystem::remove(testing::TempDir() + name_); }

  Tensor Normal(const std::vector<int64_t>& shape) {
    return Tensor::F32(shape, reference::NormalTensor(random_, shape).values);
  }

  const std::string name_ = absl::StrCat("ternd-", getpid(), ".safetensors");
  reference::Random random_{1};
  ServerProcess server_{{"--model_dir=" + testing::TempDir()}};
  Client client_{server_.address()};
  Model model_;
  Prompt prompt_{
      .text = Normal({5, kWidth}), .size = {32, 48}, .references = {Normal({2, 2, 128})}};
};

TEST_F(ModelCalls, AModelIsListedUntilItIsUnloaded) {
  const Model listed = client_.ListModels()->at(0);
  EXPECT_EQ(listed.handle, model_.handle);
  EXPECT_EQ(listed.width, kWidth);
  EXPECT_EQ(listed.weights.at("single_blocks.0.linear2").handle,
            model_.single_blocks[0].out.handle);
  EXPECT_EQ(server_.Metric("ternd_store_models"), 1);
  EXPECT_THAT(client_.UnloadModel(listed), FailsWith(kNotFound, "no such hold"));

  EXPECT_THAT(client_.UnloadModel(model_), IsOk());
  EXPECT_THAT(*client_.ListModels(), IsEmpty());
  EXPECT_THAT(*client_.ListWeights(), IsEmpty());
  EXPECT_THAT(client_.Denoise(model_, prompt_), FailsWith(kNotFound, "load it first"));
}

TEST_F(ModelCalls, ALostModelIsLoadedAgainForItselfOrForAWeight) {
  const absl::Cord expected = client_.Denoise(model_, prompt_).value().output.data;
  const Client other(server_.address());
  ASSERT_THAT(other.UnloadModel(model_), IsOk());
  EXPECT_EQ(client_.Denoise(model_, prompt_).value().output.data, expected);
  EXPECT_THAT(client_.UnloadModel(model_), IsOk());
  EXPECT_THAT(*client_.ListModels(), IsEmpty());

  ASSERT_THAT(other.UnloadModel(client_.LoadModel(name_).value()), IsOk());
  EXPECT_THAT(client_.Linear(Normal({kWidth}), model_.single_blocks[0].proj), IsOk());
}

TEST_F(ModelCalls, AStepOfDenoiseFollowsTheVelocity) {
  const Tensor noise = Normal({6, kWidth});
  std::vector<float> expected = noise.ToVector<float>();
  const auto velocity = client_.DitForward(model_, noise, 0.75, prompt_)->output.ToVector<float>();
  for (size_t i = 0; i < expected.size(); ++i) expected[i] -= 0.5F * velocity[i];
  const auto result = client_.Denoise(model_, prompt_, {.sigmas = {0.75, 0.25}, .noise = noise});
  EXPECT_THAT(result->output.ToVector<float>(), Pointwise(FloatNear(2e-3), expected));
}

TEST_F(ModelCalls, ProgressCanStopDenoise) {
  std::vector<int> seen;
  auto until_three = [&](int done, int /*steps*/) { return seen.emplace_back(done) < 3; };
  EXPECT_THAT(client_.Denoise(model_, prompt_, {.steps = 2, .on_progress = until_three}), IsOk());
  EXPECT_THAT(client_.Denoise(model_, prompt_, {.steps = 1000, .on_progress = until_three}),
              FailsWith(kCancelled));
  EXPECT_THAT(seen, ElementsAre(1, 2, 1, 2, 3));
}

TEST_F(ModelCalls, ItsDoubleBlocksChangeOnlyTheStreamWhoseGatesAreOpen) {
  const Tensor h = Normal({3, kWidth});
  const DoubleBlocksArgs args{
      .text_tokens = 1,
      .text_modulation = Tensor::F32({6, kWidth}, std::vector<float>(6 * kWidth)),
      .image_modulation = Normal({6, kWidth}),
      .cos = Normal({3, kWidth / 2}),
      .sin = Normal({3, kWidth / 2}),
      .num_heads = 1};
  const absl::Cord output = client_.DitDoubleBlocks(h, model_.double_blocks, args)->output.data;
  EXPECT_EQ(output.Subcord(0, 4 * kWidth), h.data.Subcord(0, 4 * kWidth));
  EXPECT_NE(output, h.data);
}

TEST_F(ModelCalls, DecodeNeedsAVae) {
  EXPECT_THAT(client_.Decode(model_, Normal({6, kWidth}), prompt_.size, ImageFormat::kPng),
              FailsWith(kFailedPrecondition, "no VAE"));
}

TEST_F(ModelCalls, ConvTakesEveryArgument) {
  const Tensor x = Tensor::F32({1, 5, 2}, {1, 10, 2, 20, 3, 30, 4, 40, 5, 50});
  const ConvArgs args{.bias = Tensor::F32({2}, {0.5, 0}),
                      .stride = {3},
                      .padding = {1},
                      .dilation = {2},
                      .groups = 2};
  const auto result = client_.Conv(x, Tensor::F32({2, 2, 1}, {1, 2, -1, 1}), args);
  ASSERT_THAT(result, IsOk());
  EXPECT_THAT(result->output.ToVector<float>(), ElementsAre(4.5, 20, 13.5, 20));
}

}  // namespace
}  // namespace ternd::client
