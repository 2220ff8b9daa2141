#include "kernels/formats/weight_format.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <type_traits>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/formats/gguf_blocks.h"
#include "kernels/formats/half.h"

namespace ternd {
namespace {

constexpr int kGroup = TernaryBlock::kWeights;
constexpr uint8_t kFourZeros = 0x55;

// Returns false if a code is 3.
bool CheckCodes(const TernaryBlock& block) {
  uint8_t both_bits = 0;
  for (const uint8_t byte : block.codes) both_bits |= byte & byte >> 1;
  return (both_bits & 0x55) == 0;
}

void Pack(const uint8_t* codes, TernaryBlock& block) {
  for (int i = 0; i < kGroup / 4; ++i) {
    const auto four = LoadUnaligned<uint32_t>(codes, i);
    block.codes[i] = static_cast<uint8_t>(four | four >> 6 | four >> 12 | four >> 18);
  }
}

template <class Block>
constexpr int kBlocksInRun = CeilDiv(kGroup, Block::kWeights);

template <class Block>
void DecodeBlocks(const uint8_t* run, float* to) {
  for (int i = 0; i < kBlocksInRun<Block>; ++i) {
    const auto block = LoadUnaligned<Block>(run, i);
    uint8_t codes[Block::kWeights];
    block.Unpack(codes);
    const float scale = FromF16(block.scale_f16);
    for (const uint8_t code : codes) *to++ = static_cast<float>(code - 1) * scale;
  }
}

template <class Block>
bool BlocksToTernary(const uint8_t* run, TernaryBlock* to) {
  const auto block = LoadUnaligned<Block>(run);
  uint8_t codes[Block::kWeights];
  block.Unpack(codes);
  for (int i = 0; i < Block::kWeights / kGroup; ++i) {
    Pack(codes + i * kGroup, to[i]);
    to[i].scale_f16 = block.scale_f16;
  }
  return std::all_of(to, to + Block::kWeights / kGroup, CheckCodes);
}

template <>
bool BlocksToTernary<Q1Block>(const uint8_t* run, TernaryBlock* to) {
  const auto block = LoadUnaligned<Q1Block>(run);
  uint16_t codes[kGroup / 8];
  for (int i = 0; i < kGroup / 8; ++i) {
    uint16_t spread = (block.bits[i] | block.bits[i] << 4) & 0x0f0f;
    spread = (spread | spread << 2) & 0x3333;
    codes[i] = ((spread | spread << 1) & 0x5555) << 1;
  }
  std::memcpy(to->codes, codes, sizeof(codes));
  to->scale_f16 = block.scale_f16;
  return true;
}

template <>
bool BlocksToTernary<Pq2Block>(const uint8_t* run, TernaryBlock* to) {
  const auto block = LoadUnaligned<Pq2Block>(run);
  std::ranges::copy(block.codes, to->codes);
  to->scale_f16 = block.scale_f16;
  return CheckCodes(*to);
}

// The two halves must share their scale, unless one of them is all zeros.
template <>
bool BlocksToTernary<Q2Block>(const uint8_t* run, TernaryBlock* to) {
  to->scale_f16 = 0;
  for (int i = 0; i < 2; ++i) {
    auto half = LoadUnaligned<Q2Block>(run, i);
    if ((half.scale_f16 & 0x7fff) == 0) std::ranges::fill(half.codes, kFourZeros);
    std::ranges::copy(half.codes, to->codes + i * sizeof(half.codes));
    if (std::ranges::all_of(half.codes, [](uint8_t byte) { return byte == kFourZeros; })) continue;
    if (to->scale_f16 != 0 && to->scale_f16 != half.scale_f16) return false;
    to->scale_f16 = half.scale_f16;
  }
  return CheckCodes(*to);
}

template <class Block>
constexpr FormatTraits Blocks(WeightFormat format, std::string_view name) {
  return {.format = format,
          .name = name,
          .run_weights = kBlocksInRun<Block> * Block::kWeights,
          .run_bytes = kBlocksInRun<Block> * sizeof(Block),
          .decode = DecodeBlocks<Block>,
          .to_ternary = BlocksToTernary<Block>};
}

void DecodeTernary(const uint8_t* run, float* to) {
  static constexpr auto kSignsOfByte = [] {
    std::array<std::array<float, 4>, 256> signs{};
    for (int byte = 0; byte < 256; ++byte) {
      const TernaryBlock block{{static_cast<uint8_t>(byte)}};
      for (int j = 0; j < 4; ++j) signs[byte][j] = static_cast<float>(block.Sign(j));
    }
    return signs;
  }();
  const auto block = LoadUnaligned<TernaryBlock>(run);
  const float scale = FromF16(block.scale_f16);
  for (const uint8_t byte : block.codes) {
    const std::array<float, 4> signs = kSignsOfByte[byte];
    for (const float sign : signs) *to++ = sign * scale;
  }
}

bool CopyTernary(const uint8_t* run, TernaryBlock* to) {
  *to = LoadUnaligned<TernaryBlock>(run);
  return true;
}

template <DType Type>
void DecodeDense(const uint8_t* run, float* to) {
  for (int i = 0; i < kGroup; ++i) to[i] = LoadFloat(Type, run, i);
}

// Works on the bits, by which magnitudes order as integers do, so that its loops are vectorised.
template <DType Type>
bool DenseToTernary(const uint8_t* run, TernaryBlock* to) {
  using Bits = std::conditional_t<SizeOf(Type) == 4, int32_t, int16_t>;
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
  const auto values = LoadUnaligned<std::array<Bits, kGroup>>(run);
  Bits largest = 0;
  for (const Bits value : values) largest = std::max<Bits>(largest, value & kMagnitude);
  uint8_t codes[kGroup];
  Bits others = 0;
  for (int i = 0; i < kGroup; ++i) {
    const Bits magnitude = values[i] & kMagnitude;
    const Bits sign_code = values[i] < 0 ? 0 : 2;
    others |= magnitude == largest ? 0 : magnitude;
    codes[i] = magnitude == 0 ? 1 : sign_code;
  }
  Pack(codes, *to);
  to->scale_f16 = ToF16(LoadFloat(Type, reinterpret_cast<const uint8_t*>(&largest), 0));
  return others == 0;
}

template <DType Type>
constexpr FormatTraits Dense(WeightFormat format, std::string_view name) {
  return {
      format, name, kGroup, kGroup * SizeOf(Type), Type, DecodeDense<Type>, DenseToTernary<Type>};
}

using enum WeightFormat;

// In the order of the enumerators.
constexpr FormatTraits kFormats[] = {
    {kTq2_0_g128, "tq2_0_g128", kGroup, sizeof(TernaryBlock), {}, DecodeTernary, CopyTernary},
    Blocks<Tq1Block>(kTq1_0, "tq1_0"),
    Blocks<Tq2Block>(kTq2_0, "tq2_0"),
    Blocks<Q1Block>(kQ1_0, "q1_0"),
    Blocks<Q2Block>(kQ2_0, "q2_0"),
    Blocks<Pq2Block>(kPq2_0, "pq2_0"),
    Blocks<Ptq1Block>(kPtq1_0, "ptq1_0"),
    Dense<DType::kF32>(kF32, "f32"),
    Dense<DType::kF16>(kF16, "f16"),
    Dense<DType::kBF16>(kBf16, "bf16"),
};
static_assert(std::ranges::all_of(kFormats, [](const FormatTraits& traits) {
  return &traits == &kFormats[static_cast<int>(traits.format)] &&
         traits.run_weights <= FormatTraits::kMostRunWeights;
}));

}  // namespace

const FormatTraits& TraitsOf(WeightFormat format) { return kFormats[static_cast<int>(format)]; }

absl::StatusOr<WeightFormat> ParseWeightFormat(std::string_view name) {
  const auto* const found = std::ranges::find(kFormats, name, &FormatTraits::name);
  if (found != std::end(kFormats)) return found->format;
  auto append_name = [](std::string* out, const FormatTraits& traits) { out->append(traits.name); };
  return absl::InvalidArgumentError(absl::StrFormat(R"(format is "%s"; it must be one of %s)",
                                                    absl::CHexEscape(name.substr(0, 64)),
                                                    absl::StrJoin(kFormats, ", ", append_name)));
}

}  // namespace ternd
