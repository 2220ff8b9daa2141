#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/portable.h"

// Seeded Gaussian noise, as MLX draws it. Each sample depends only on the seed, its index and the
// number of samples, so any thread of any device can compute it.
namespace ternd {

// Word `index` of `count`. Threefry-2x32 makes words j and j + count / 2 from those two numbers.
TERND_HOST_DEVICE constexpr uint32_t RandomWord(uint64_t seed, uint32_t index, uint32_t count) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const auto high = static_cast<uint32_t>(seed >> 32);
  const auto low = static_cast<uint32_t>(seed);
  const uint32_t key[3] = {high, low, high ^ low ^ 0x1bd11bdaU};
  const uint32_t half = CeilDiv(count, 2);
  const uint32_t pair = index < half ? index : index - half;
  uint32_t a = pair + key[0];
  uint32_t b = pair + half + key[1];
  for (uint32_t i = 0; i < 5; ++i) {
    for (const int rotation : kRotations[i % 2]) {
      a += b;
      b = (b << rotation | b >> (32 - rotation)) ^ a;
    }
    a += key[(i + 1) % 3];
    b += key[(i + 2) % 3] + i + 1;
  }
  return index < half ? a : b;
}

// The single-precision fit of M. Giles, "Approximating the erfinv function", for |x| < 1.
TERND_HOST_DEVICE inline float InverseErf(float x) {
  constexpr float kCentre[] = {2.81022636e-08F,  3.43273939e-07F, -3.5233877e-06F,
                               -4.39150654e-06F, 0.00021858087F,  -0.00125372503F,
                               -0.00417768164F,  0.246640727F,    1.50140941F};
  constexpr float kTails[] = {-0.000200214257F, 0.000100950558F, 0.00134934322F,
                              -0.00367342844F,  0.00573950773F,  -0.0076224613F,
                              0.00943887047F,   1.00167406F,     2.83297682F};
  const float w = -logf((1 - x) * (1 + x));
  const bool central = w < 5;
  const float t = central ? w - 2.5F : sqrtf(w) - 3;
  float sum = 0;
  for (int i = 0; i < 9; ++i) sum = sum * t + (central ? kCentre[i] : kTails[i]);
  return sum * x;
}

// Sample `index` of `count`, which is standard normal.
TERND_HOST_DEVICE inline float NormalSample(uint64_t seed, uint32_t index, uint32_t count) {
  constexpr float kBelowOne = 1 - 0x1p-24F;
  constexpr float kRootOfTwo = 1.41421356F;  // NOLINT(modernize-use-std-numbers)
  const float unit = static_cast<float>(RandomWord(seed, index, count)) * 0x1p-32F;
  return kRootOfTwo * InverseErf(2 * (unit < kBelowOne ? unit : kBelowOne) - kBelowOne);
}

// What Backend::FillNoise() writes at [token, channel]. Samples are drawn channel by channel.
TERND_HOST_DEVICE inline float NoiseAt(uint64_t seed, uint32_t token, uint32_t channel,
                                       uint32_t tokens, uint32_t channels) {
  return NormalSample(seed, channel * tokens + token, channels * tokens);
}

}  // namespace ternd
