#include "tests/kernels/fixture.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "hwy/targets.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"

namespace ternd::test {
namespace {

std::string Describe(const HostTensor& tensor) {
  return absl::StrFormat("%s %v", Name(tensor.dtype), tensor.Unplaced().shape);
}

// Opened once and never closed: at exit, the CUDA runtime may be gone already.
const absl::StatusOr<std::unique_ptr<Device>>& SharedDevice(std::string_view name) {
  using Opened = absl::StatusOr<std::unique_ptr<Device>>;
  if (name.starts_with("cpu")) {
    static const auto* const cpu = new Opened(OpenCpuDevice());
    return *cpu;
  }
  static const auto* const cuda = new Opened(OpenCudaDevice(0));
  return *cuda;
}

bool GpuIsRequired() {
  const char* const value = std::getenv("TERND_REQUIRE_GPU");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

std::string Describe(const LinearInputs& inputs) {
  return absl::StrFormat("x %s, weight [%d, %d]", Describe(inputs.x), inputs.weight->type().rows(),
                         inputs.weight->type().columns());
}

std::string Describe(const AttentionInputs& inputs) {
  std::string text = absl::StrFormat("%s, q %s, k %s, v %s",
                                     inputs.layout == AttentionLayout::kBhsd ? "bhsd" : "bshd",
                                     Describe(inputs.q), Describe(inputs.k), Describe(inputs.v));
  if (inputs.scale) absl::StrAppend(&text, ", scale ", *inputs.scale);
  if (inputs.causal == Causal::kTopLeft) text += ", top left";
  if (inputs.causal == Causal::kBottomRight) text += ", bottom right";
  if (inputs.mask) absl::StrAppend(&text, ", mask ", inputs.mask->shape);
  auto list = [&](std::string_view name, const std::vector<int64_t>& values) {
    if (!values.empty()) absl::StrAppend(&text, ", ", name, " ", absl::StrJoin(values, " "));
  };
  list("seq_offsets", inputs.sequences.seq_offsets);
  list("key_offsets", inputs.sequences.key_offsets);
  list("key_lengths", inputs.sequences.key_lengths);
  return text;
}

std::string Describe(const HstuInputs& inputs) {
  const auto [causal, context, window, tail] = inputs.mask;
  return absl::StrFormat(
      "q %s, k %s, v %s, offsets [%s], targets [%s], causal %v, context %d, window %d, tail %d, "
      "bias %s",
      Describe(inputs.q), Describe(inputs.k), Describe(inputs.v),
      absl::StrJoin(inputs.seq_offsets, ", "), absl::StrJoin(inputs.num_targets, ", "), causal,
      context, window, tail, inputs.bias ? Describe(*inputs.bias) : "none");
}

std::string Describe(const StackInputs& inputs) {
  const int64_t width = inputs.h.shape[1];
  return absl::StrFormat("h %s, %d heads of %d, MLP width %d, %d blocks", Describe(inputs.h),
                         inputs.num_heads, width / inputs.num_heads,
                         inputs.blocks.empty() ? 0 : inputs.blocks[0].out->type().columns() - width,
                         inputs.blocks.size());
}

testing::AssertionResult SameBits(const HostTensor& a, const HostTensor& b) {
  if (a.dtype != b.dtype || a.shape != b.shape || a.values.size() != b.values.size()) {
    return testing::AssertionFailure() << Describe(a) << " is not " << Describe(b);
  }
  auto bits = [](float value) { return std::bit_cast<uint32_t>(value); };
  const auto [of_a, of_b] = std::ranges::mismatch(a.values, b.values, {}, bits, bits);
  if (of_a == a.values.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << absl::StrFormat("%s first differs at element %d: %.9g and %.9g", Describe(a),
                            of_a - a.values.begin(), *of_a, *of_b);
}

void KernelTest::SetUp() {
  if (GetParam().device == "cpu_avx2") {
    if ((hwy::SupportedTargets() & HWY_AVX2) == 0) GTEST_SKIP() << "this processor has no AVX2";
    hwy::SetSupportedTargetsForTest(HWY_AVX2);
  }
  const absl::StatusOr<std::unique_ptr<Device>>& device = SharedDevice(GetParam().device);
  if (absl::IsNotFound(device.status()) && !GpuIsRequired()) {
    GTEST_SKIP() << device.status().message();
  }
  ASSERT_TRUE(device.ok()) << device.status();
  device_ = device->get();
  runner_.emplace(*device_, precision());
}

void KernelTest::TearDown() { hwy::SetSupportedTargetsForTest(0); }

}  // namespace ternd::test
