#pragma once

#include "kernels/cuda/conv/gemm_memory.cuh"
#include "kernels/cuda/numbers.cuh"

namespace ternd::cuda::conv {

// Warps that apply the norm to each patch where it lies, while the one before it is being
// multiplied. A thread keeps to eight channels, and leaves the zeros of the padding alone.
class Normaliser {
 public:
  __device__ Normaliser(const GemmParams& p, GemmMemory& memory) : p_(p), memory_(memory) {}

  __device__ void Run() {
    Cursor cursor = GemmMemory::PixelCursor(true);
    p_.ForEachTask([&](const Task& task) {
      const uint32_t inside = PixelsInside(Origin(p_, task));
#pragma unroll 1
      for (int chunk = 0; chunk < p_.tiling.filter.chunks; ++chunk) {
        ReadNorm(chunk * kChunkChannels + octet_ * Octet::kSize);
        Await(memory_.pixels_loaded[cursor.stage], cursor.phase);
        Apply(memory_.Pixels(true, cursor.stage), inside);
        cutlass::arch::fence_view_async_shared();
        Signal(memory_.pixels_normalised[cursor.stage]);
        cursor.Advance();
      }
    });
  }

 private:
  static constexpr int kOctets = kChunkChannels / Octet::kSize;
  static constexpr int kPixelsAtOnce = kNormWarps * kWarp / kOctets;
  static constexpr int kRounds = CeilDiv(TileShape{true}.loaded_pixels(), kPixelsAtOnce);
  static_assert(kRounds <= 32);

  // A bit for each round.
  __device__ uint32_t PixelsInside(const Origin& at) const {
    const auto height = static_cast<unsigned>(p_.step.in.height());
    const auto width = static_cast<unsigned>(p_.step.in.width());
    uint32_t bits = 0;
#pragma unroll 2
    for (int round = 0; round < kRounds; ++round) {
      const unsigned pixel = first_pixel_ + round * kPixelsAtOnce;
      const bool inside = pixel < p_.tile.loaded_pixels() && at.y + pixel / kPatchWidth < height &&
                          at.x + pixel % kPatchWidth < width;
      bits |= uint32_t{inside} << round;
    }
    return bits;
  }

  // For SiLU, it makes the norm give half of its argument.
  __device__ void ReadNorm(int first) {
    const float factor = p_.activation.silu ? 0.5F : 1;
    // Past the last channel the filter has zeros, so any norm will do.
    first = min(first, static_cast<int>(p_.step.in.channels) - Octet::kSize);
    const auto* const affines = reinterpret_cast<const float4*>(p_.activation.affines + first);
#pragma unroll
    for (int i = 0; i < Octet::kSize; i += 2) {
      const float4 two = affines[i / 2];
      scale_[i] = two.x * factor;
      shift_[i] = two.y * factor;
      scale_[i + 1] = two.z * factor;
      shift_[i + 1] = two.w * factor;
    }
  }

  __device__ void Apply(std::byte* patch, uint32_t inside) const {
    constexpr int kTogether = 3;
    auto at = [&](int round) -> uint4& {
      const int pixel = first_pixel_ + round * kPixelsAtOnce;
      __builtin_assume(pixel >= 0);
      return *reinterpret_cast<uint4*>(patch + sm90::Swizzled(pixel, octet_ * sizeof(uint4)));
    };
#pragma unroll 1
    for (int round = 0; round < kRounds && inside >> round != 0; round += kTogether) {
      Octet x[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const uint4 stored = inside >> (round + i) & 1 ? at(round + i) : uint4{};
        x[i] = Unpack<F16>(stored) * scale_ + shift_;
      }
      if (p_.activation.silu) {
#pragma unroll
        for (int i = 0; i < kTogether * Octet::kSize; ++i) {
          float& value = x[i / Octet::kSize][i % Octet::kSize];
          value = SiluOfTwice(value);
        }
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (inside >> (round + i) & 1) at(round + i) = Pack<F16>(x[i]);
      }
    }
  }

  const GemmParams& p_;
  GemmMemory& memory_;
  const int octet_ = threadIdx.x % kOctets;
  const unsigned first_pixel_ = threadIdx.x % kWarpgroup / kOctets;
  Octet scale_, shift_;
};

}  // namespace ternd::cuda::conv
