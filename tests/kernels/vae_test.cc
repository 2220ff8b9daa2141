#include <png.h>

#include <bit>
#include <cstring>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "kernels/cpu/cpu_device.h"
#include "server/models/png.h"
#include "server/models/vae_decoder.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/rejects.h"
#include "tests/reference/images.h"

namespace ternd::test {
namespace {

using reference::Picture;
using reference::VaeCase;

constexpr double kVaeBound = 0.015;

reference::VaeShape TinyVae() {
  return {.latent_channels = 4, .norm_groups = 4, .widths = {16, 8}};
}

// One fused step of the decoder.
struct Layer {
  int64_t height, width, inputs, outputs, side = 3;
  bool norm = false, residual = false, upsample = false;
};

class VaeLayerTest : public KernelTest {
 protected:
  static constexpr int64_t kGroups = 4;

  template <class T = float>
  T* Place(const HostTensor& host) {
    Tensor tensor;
    EXPECT_TRUE(runner().Place(host, tensor).ok());
    return reinterpret_cast<T*>(tensor.data);
  }

  // Gives `image` random values, stored as the decoder stores them, and returns those.
  Picture Fill(Image& image) {
    image.dtype = DType::kF16;
    image.step = 16;
    const HostTensor stored =
        reference::NormalTensor(random_, {1, image.height(), image.width(), image.channels},
                                0.5F / image.step, 1 / image.step)
            .As(image.dtype);
    image.data = Place<std::byte>(stored);
    Picture picture = Picture::Of(stored);
    for (double& value : picture.values) value *= image.step;
    return picture;
  }

  Picture AddNorm(const Picture& x, ConvStep& step) {
    const HostTensor weight = reference::NormalTensor(random_, {x.channels()}, 1, 0.2F);
    const HostTensor bias = reference::NormalTensor(random_, {x.channels()});
    const std::vector<double> moments = reference::MomentsOfGroups(x, kGroups);
    const HostTensor narrow{DType::kF32, {2 * kGroups}, {moments.begin(), moments.end()}};
    step.norm = {Place(weight), Place(bias), {Place<Moments>(narrow), kGroups}, 1e-6F, true};
    return reference::Silu(reference::GroupNorm(x, kGroups, weight, bias));
  }

  double ErrorOf(void* data, DType dtype, float step, const std::vector<double>& expected) {
    Tensor tensor = HostTensor{dtype, {std::ssize(expected)}}.Unplaced();
    tensor.data = static_cast<std::byte*>(data);
    HostTensor host = HostTensor::FromBytes(tensor, runner().backend().Download(tensor).value());
    for (float& value : host.values) value *= step;
    return reference::MeasureError(host, expected).whole;
  }

  void ExpectAccurate(const Layer& layer) {
    SCOPED_TRACE(absl::StrFormat("%dx%d pixels, %d to %d channels, side %d", layer.height,
                                 layer.width, layer.inputs, layer.outputs, layer.side));
    ASSERT_TRUE(runner().Begin().ok());
    Backend& backend = runner().backend();
    const ConvAxis axis{.kernel = layer.side, .padding = layer.side / 2};
    const Convolution convolution{layer.inputs, layer.outputs, 1, {{}, axis, axis}, layer.upsample};
    ConvStep step{convolution, {.size = {1, layer.height, layer.width}, .channels = layer.inputs}};
    step.out = convolution.ResultFor(step.in);
    const reference::Filter filter =
        reference::RandomFilter(random_, {layer.outputs, layer.side, layer.side, layer.inputs});

    Picture x = Fill(step.in);
    const Picture old = Fill(step.out);
    if (layer.norm) x = AddNorm(x, step);
    x = reference::Conv(layer.upsample ? reference::Upsample(x) : x, filter);
    if (layer.residual) {
      step.residual = step.out.data;
      x = reference::Add(x, old);
    }

    std::byte* const packed = *backend.workspace().Allocate(device().FilterBytes(convolution));
    const Matrix weight = convolution.WeightAt(Place<std::byte>(filter.weight), DType::kF32);
    ASSERT_EQ(backend.PackFilter(convolution, weight, packed), absl::OkStatus());
    step.filter = packed;
    step.bias = Place(*filter.bias);
    step.out_moments = {*backend.workspace().NewArray<Moments>(kGroups), kGroups};
    ASSERT_EQ(backend.Convolve(step), absl::OkStatus());
    ASSERT_EQ(backend.Wait(), absl::OkStatus());
    const double bound = reference::LinearBound(DType::kF16).accurate;
    EXPECT_LE(ErrorOf(step.out.data, step.out.dtype, step.out.step, x.values), bound);
    EXPECT_LE(
        ErrorOf(step.out_moments.data, DType::kF32, 1, reference::MomentsOfGroups(x, kGroups)),
        bound);
  }

  void ExpectAccurateAtEachSize(Layer layer) {
    for (const auto& sizes : {std::array{32, 8, 64, 64}, {1, 1, 12, 4}, {35, 19, 144, 200}}) {
      std::tie(layer.height, layer.width, layer.inputs, layer.outputs) = std::tuple_cat(sizes);
      ExpectAccurate(layer);
    }
  }
};

TEST_P(VaeLayerTest, TakesMoments) {
  ExpectAccurateAtEachSize({.side = 1});
  ExpectAccurateAtEachSize({.side = 3});
}

TEST_P(VaeLayerTest, NormalisesBeforeItPads) {
  ExpectAccurateAtEachSize({.side = 1, .norm = true});
  ExpectAccurateAtEachSize({.side = 3, .norm = true});
}

TEST_P(VaeLayerTest, AddsInPlace) {
  ExpectAccurateAtEachSize({.side = 1, .residual = true});
  ExpectAccurateAtEachSize({.side = 3, .residual = true});
}

TEST_P(VaeLayerTest, Upsamples) { ExpectAccurateAtEachSize({.upsample = true}); }

TEST_P(VaeLayerTest, DoesAllAtOnceOnALargeImage) {
  ExpectAccurate({100, 90, 16, 68, 3, true, true, true});
  for (const int64_t height : {23, 32}) ExpectAccurate({height, 899, 16, 4, 3, true, true});
}

TERND_IN_ACCURATE_MODE(VaeLayerTest);

absl::StatusOr<VaeWeights> Read(VaeCase& vae, int64_t norm_groups = TinyVae().norm_groups) {
  auto lookup = [&](std::string_view name) -> absl::StatusOr<Tensor> {
    const auto found = vae.tensors.find(name);
    if (found == vae.tensors.end()) return absl::NotFoundError(name);
    Tensor tensor = found->second.Unplaced();
    tensor.data = reinterpret_cast<std::byte*>(found->second.values.data());
    return tensor;
  };
  return VaeWeights::Read(lookup, {.norm_groups = norm_groups});
}

absl::StatusOr<HostTensor> Decode(Device& device, VaeCase& vae, int64_t norm_groups, int64_t rows,
                                  PixelFormat format = PixelFormat::kFloat) {
  ABSL_ASSIGN_OR_RETURN(VaeWeights weights, Read(vae, norm_groups));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<ResidentWeight> resident, weights.Load(device));
  VaeDecodeOp op{.height = rows * weights.token_side(),
                 .width = vae.latents.shape[0] / rows * weights.token_side(),
                 .format = format};
  op.vae = std::make_shared<VaeWeights>(std::move(weights));
  op.weight.resident = resident.get();
  Runner runner(device, Precision::kAccurate);
  ABSL_RETURN_IF_ERROR(runner.Begin());
  ABSL_RETURN_IF_ERROR(runner.Place(vae.latents, op.latents));
  return runner.Finish(op);
}

class VaeTest : public KernelTest {
 protected:
  void ExpectAccurate(const reference::VaeShape& shape, int64_t rows, int64_t columns) {
    VaeCase vae = reference::RandomVaeCase(random_, shape, rows, columns);
    const absl::StatusOr<HostTensor> pixels = Decode(device(), vae, shape.norm_groups, rows);
    ASSERT_TRUE(pixels.ok()) << pixels.status();
    const double error = reference::MeasureError(*pixels, vae.pixels).whole;
    std::cout << "width " << shape.widths[0] << ": error " << error << '\n';
    EXPECT_LE(error, kVaeBound);
  }
};

TEST_P(VaeTest, SmallDecodersMeetTheBound) {
  ExpectAccurate(TinyVae(), 1, 1);
  ExpectAccurate({3, 2, {10}}, 2, 5);
  ExpectAccurate({32, 8, {96, 64, 48}}, 5, 3);
}

TEST_P(VaeTest, BothPublishedWidthsMeetTheBound) {
  ExpectAccurate({32, 32, {512, 512, 256, 128}}, 1, 1);
  ExpectAccurate({32, 32, {384, 384, 192, 96}}, 1, 2);
}

TEST_P(VaeTest, TheStreamMayBeFarFromOne) {
  for (const float gain : {0.05F, 1e5F}) ExpectAccurate({8, 4, {32, 16}, gain}, 4, 3);
}

TEST_P(VaeTest, AStreamBeyondItsRangeIsAnError) {
  VaeCase vae = reference::RandomVaeCase(random_, {8, 4, {32, 16}, 1e8F}, 2, 2);
  const absl::Status status = Decode(device(), vae, 4, 2).status();
  EXPECT_TRUE(absl::IsOutOfRange(status) && absl::StrContains(status.message(), "latents"))
      << status;
}

TEST_P(VaeTest, BytesAreThePixelsRounded) {
  VaeCase vae = reference::RandomVaeCase(random_, TinyVae(), 9, 5);
  const HostTensor pixels = Decode(device(), vae, 4, 9).value();
  const HostTensor words = Decode(device(), vae, 4, 9, PixelFormat::kRgb8).value();
  ASSERT_EQ(words.values.size() * sizeof(float), pixels.values.size());
  const auto* const bytes = reinterpret_cast<const uint8_t*>(words.values.data());
  for (size_t i = 0; i < pixels.values.size(); ++i) {
    ASSERT_NEAR(bytes[i], 127.5 * (std::clamp(pixels.values[i], -1.0F, 1.0F) + 1), 0.5001) << i;
  }
}

TERND_IN_ACCURATE_MODE(VaeTest);

class VaeOnCpuTest : public testing::Test {
 protected:
  HostTensor Pixels(int threads = 1) {
    return Decode(*OpenCpuDevice(threads), vae_, 4, 17).value();
  }

  reference::Random random_{1};
  VaeCase vae_ = reference::RandomVaeCase(random_, TinyVae(), 17, 11);
};

TEST_F(VaeOnCpuTest, BitsDoNotDependOnTheThreadCount) {
  for (const int threads : {3, 16}) EXPECT_TRUE(SameBits(Pixels(threads), Pixels())) << threads;
}

TEST_F(VaeOnCpuTest, BflsNamesGiveTheSameBits) {
  const HostTensor expected = Pixels();
  for (auto& [name, tensor] : std::exchange(vae_.tensors, {})) {
    if (tensor.shape.size() == 2) tensor.shape.resize(4, 1);
    vae_.tensors[absl::StrReplaceAll(name, {{"post_quant", "decoder.post_quant"},
                                            {"mid_block.resnets.0", "mid.block_1"},
                                            {"mid_block.attentions.0", "mid.attn_1"},
                                            {"mid_block.resnets.1", "mid.block_2"},
                                            {"group_norm", "norm"},
                                            {"to_out.0", "proj_out"},
                                            {"to_", ""},
                                            {"up_blocks.0", "up.1"},
                                            {"up_blocks.1", "up.0"},
                                            {"resnets", "block"},
                                            {"conv_shortcut", "nin_shortcut"},
                                            {"upsamplers.0", "upsample"},
                                            {"conv_norm_out", "norm_out"}})] = tensor;
  }
  EXPECT_TRUE(SameBits(Pixels(), expected));
}

TEST_F(VaeOnCpuTest, AMissingMisshapenOrInfiniteTensorIsNamed) {
  for (const auto& [name, tensor] : decltype(vae_.tensors)(vae_.tensors)) {
    vae_.tensors.erase(name);
    EXPECT_TRUE(Rejects(Read(vae_).status(), name));
    (vae_.tensors[name] = tensor).shape.push_back(1);
    EXPECT_TRUE(Rejects(Read(vae_).status(), name));
    (vae_.tensors[name] = tensor).values.back() = std::numeric_limits<float>::infinity();
    EXPECT_TRUE(Rejects(Read(vae_).status(), name));
    vae_.tensors[name] = tensor;
  }
  EXPECT_TRUE(Rejects(Read(vae_, 3).status(), "3 groups"));
}

TEST_F(VaeOnCpuTest, BadSizesAreRefused) {
  auto validate = [&](int64_t height, int64_t width) {
    return VaeDecodeOp{
        std::make_shared<VaeWeights>(*Read(vae_)), {}, vae_.latents.Unplaced(), height, width}
        .Validate();
  };
  EXPECT_TRUE(validate(68, 44).ok());
  EXPECT_TRUE(Rejects(validate(67, 44), "height is 67; it must be a multiple of 4"));
  EXPECT_TRUE(Rejects(validate(68, 0), "width is 0"));
  EXPECT_TRUE(Rejects(validate(4100, 44), "to 4096"));
  EXPECT_TRUE(Rejects(validate(64, 44), "latents"));
}

TEST(PngTest, HoldsEveryByte) {
  reference::Random random(1);
  std::string rgb(7 * 13 * 3, 0);
  for (char& byte : rgb) byte = static_cast<char>(random.Bits());
  const std::string file = EncodePng(rgb, 7, 13).value();
  png_image image{.version = PNG_IMAGE_VERSION};
  ASSERT_NE(png_image_begin_read_from_memory(&image, file.data(), file.size()), 0);
  ASSERT_EQ(std::tuple(image.height, image.width, image.format), std::tuple(7, 13, PNG_FORMAT_RGB));
  std::string decoded(rgb.size(), 0);
  ASSERT_NE(png_image_finish_read(&image, nullptr, decoded.data(), 0, nullptr), 0);
  EXPECT_EQ(decoded, rgb);
  EXPECT_TRUE(Rejects(EncodePng(rgb, 7, 12).status(), "not an RGB image"));
}

}  // namespace
}  // namespace ternd::test
