#pragma once

#include <cstdint>

// The ternary and binary blocks of GGUF files. Unpack() writes a code for each weight, which is
// (code - 1) * d.
namespace ternd {

// Two bits each, low bits first.
template <int Weights>
struct SequentialBlock {
  static constexpr int kWeights = Weights;

  uint16_t scale_f16;
  uint8_t codes[Weights / 4];

  constexpr void Unpack(uint8_t* to) const {
    for (const uint8_t byte : codes) {
      for (int shift = 0; shift < 8; shift += 2) *to++ = byte >> shift & 3;
    }
  }
};

using Q2Block = SequentialBlock<64>;
using Pq2Block = SequentialBlock<128>;
static_assert(sizeof(Q2Block) == 18 && sizeof(Pq2Block) == 34);

// One bit each, low bits first, for -d or +d.
struct Q1Block {
  static constexpr int kWeights = 128;

  uint16_t scale_f16;
  uint8_t bits[16];

  constexpr void Unpack(uint8_t* to) const {
    for (const uint8_t byte : bits) {
      for (int shift = 0; shift < 8; ++shift) *to++ = (byte >> shift & 1) * 2;
    }
  }
};
static_assert(sizeof(Q1Block) == 18);

// Two bits each. The codes in a byte are 32 weights apart.
struct Tq2Block {
  static constexpr int kWeights = 256;

  uint8_t codes[2][32];
  uint16_t scale_f16;

  constexpr void Unpack(uint8_t* to) const {
    for (const auto& half : codes) {
      for (int shift = 0; shift < 8; shift += 2) {
        for (const uint8_t byte : half) *to++ = byte >> shift & 3;
      }
    }
  }
};
static_assert(sizeof(Tq2Block) == 66);

// Each byte is a fraction of 256, whose digits in base 3 are codes. A run of bytes gives all its
// first digits, then all its second ones, and so on.
template <int Weights>
struct Base3Block {
  static constexpr int kWeights = Weights;

  uint8_t first[Weights / 8], second[Weights / 16];  // Five digits each.
  uint8_t last[Weights / 64];                        // Four.
  uint16_t scale_f16;

  constexpr void Unpack(uint8_t* to) const {
    auto digits = [&](const auto& bytes, int count) {
      for (int digit = 0, power = 1; digit < count; ++digit, power *= 3) {
        for (const uint8_t byte : bytes) *to++ = static_cast<uint8_t>(byte * power) * 3 >> 8;
      }
    };
    digits(first, 5);
    digits(second, 5);
    digits(last, 4);
  }
};

using Tq1Block = Base3Block<256>;
using Ptq1Block = Base3Block<128>;
static_assert(sizeof(Tq1Block) == 54 && sizeof(Ptq1Block) == 28);

}  // namespace ternd
