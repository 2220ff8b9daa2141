#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/core/views.h"
#include "kernels/core/workspace.h"
#include "kernels/cuda/attention/args.h"
#include "kernels/cuda/runtime.h"

namespace ternd::cuda::sm90 {

// A tile of keys and values in 8 bits, for fast mode.
struct QuantizedKv {
  static constexpr int kDim = 128, kKeys = 128;
  // Eight more rows hold a 1 for each key, so that the product also adds up the weights.
  static constexpr int kValueRows = kDim + 8;

  // Both matrices are swizzled already.
  struct alignas(256) Keys {
    std::byte matrix[kKeys * kDim];  // int8, less a vector that the whole head shares.
    float key_step, value_step;
  };
  struct Values {
    std::byte matrix[kValueRows * kKeys];  // FP8, transposed.
  };

  Keys keys;
  Values values;
};

// Queues the making of QuantizedKv[batch, heads, tiles] from 16-bit heads of QuantizedKv::kDim.
absl::StatusOr<const std::byte*> QuantizeKv(const Heads& k, const Heads& v, Workspace& workspace,
                                            const Queue& queue);

// Each picks the kernel for `args.step` and `args.steps`.
AttentionKernel SoftmaxKernel(const AttentionArgs& args);
AttentionKernel HstuKernel(const AttentionArgs& args);
AttentionKernel FastKernel(const AttentionArgs& args);

}  // namespace ternd::cuda::sm90
