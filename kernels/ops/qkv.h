#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/core/backend.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"

// What softmax attention and HSTU attention share.
namespace ternd {

enum class AttentionLayout : uint8_t {
  kBhsd,  // [batch, heads, tokens, head_dim]
  kBshd,  // [batch, tokens, heads, head_dim]
};

// An op's queries, keys and values. All methods but Validate() need valid ones.
struct Qkv {
  static constexpr int64_t kMaxHeadDim = 512;

  const Tensor &q, &k, &v;
  AttentionLayout layout;
  bool jagged;  // [tokens, heads, head_dim] whatever the layout, and read as one batch entry.

  // Returns InvalidArgument, naming the cause.
  absl::Status Validate() const;
  absl::Status CheckSupport(const DeviceInfo& device) const;

  std::array<Heads, 3> AsHeads() const;
  AttentionSize Size(bool hides_keys) const;
  absl::StatusOr<Shape> ResultShape() const;

  // Queues an AttendStep, after `complete` has added the op's own fields. The scale is
  // 1 / sqrt(head_dim) if unset. Without queries or keys there is no step, and the result is zero.
  absl::StatusOr<Tensor> Attend(Backend& backend, std::optional<float> scale, DType out_dtype,
                                Precision precision, absl::Span<const Sequence> sequences,
                                absl::FunctionRef<absl::Status(AttendStep&)> complete) const;
};

absl::Status ExpectFinite(std::string_view field, std::optional<float> value);

// One for each of [sequences, heads, queries, keys].
using ScoreAxes = std::array<int64_t, 4>;

// The strides with which a dense tensor broadcasts to `sizes`, or InvalidArgument if it does not.
absl::StatusOr<ScoreAxes> BroadcastStrides(std::string_view field, const Shape& shape,
                                           const ScoreAxes& sizes);

// The same as a view, which has no data yet.
template <class T>
absl::StatusOr<ScoresView<T>> BroadcastOverScores(std::string_view field, const Shape& shape,
                                                  const ScoreAxes& sizes) {
  ABSL_ASSIGN_OR_RETURN(const ScoreAxes strides, BroadcastStrides(field, shape, sizes));
  return ScoresView<T>{nullptr, strides[0], strides[1], strides[2], strides[3]};
}

}  // namespace ternd
