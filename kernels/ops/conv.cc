#include "kernels/ops/conv.h"

#include <algorithm>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {
namespace {

int AxesOf(const ConvOp& op) { return op.x.shape.rank() - 2; }

// The place among an Image's axes of one of the op's.
int ImageAxis(const ConvOp& op, int axis) { return kImageAxes - AxesOf(op) + axis; }

int64_t ValueFor(int axis, const std::vector<int64_t>& values, int64_t otherwise) {
  if (values.empty()) return otherwise;
  return values[values.size() == 1 ? 0 : axis];
}

Convolution ConvolutionOf(const ConvOp& op) {
  Convolution convolution{op.x.shape.sizes().back(), op.weight.shape[0], op.groups};
  for (int i = 0; i < AxesOf(op); ++i) {
    convolution.axes[ImageAxis(op, i)] = {op.weight.shape[i + 1], ValueFor(i, op.stride, 1),
                                          ValueFor(i, op.padding, 0), ValueFor(i, op.dilation, 1)};
  }
  return convolution;
}

Image InputOf(const ConvOp& op) {
  Image in{op.x.data, op.x.dtype, op.x.shape[0]};
  for (int i = 0; i < AxesOf(op); ++i) in.size[ImageAxis(op, i)] = op.x.shape[i + 1];
  in.channels = op.x.shape.sizes().back();
  return in;
}

absl::Status ValidateShapes(const Shape& x, const Shape& weight) {
  if (x.rank() < 3 || x.rank() > kImageAxes + 2) {
    return absl::InvalidArgumentError(
        absl::StrFormat("x has shape %v; it must be [batch, 1 to 3 sizes, inputs]", x));
  }
  if (std::ranges::count(x.sizes().subspan(1), 0) > 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("x has shape %v; only its batch may be empty", x));
  }
  if (weight.rank() != x.rank() || weight.elements() == 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "weight has shape %v; it must be [outputs, %d kernel sizes, inputs / groups], none of "
        "them 0",
        weight, x.rank() - 2));
  }
  return absl::OkStatus();
}

absl::Status ValidateChannels(int64_t inputs, const Shape& weight, int64_t groups) {
  if (groups < 1 || inputs % groups != 0 || weight[0] % groups != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "groups is %d; it must be positive and divide both x's %d inputs and weight's %d outputs",
        groups, inputs, weight[0]));
  }
  if (weight.sizes().back() == inputs / groups) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "weight has shape %v; channels come last, so its last size must be inputs / groups = %d / %d",
      weight, inputs, groups));
}

absl::Status ValidateSpacing(std::string_view field, const std::vector<int64_t>& values, int axes,
                             int64_t least) {
  if (values.size() > 1 && std::ssize(values) != axes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d values; it must have one, or one for each of x's %d axes", field,
                        values.size(), axes));
  }
  for (const int64_t value : values) {
    if (value < least || value > ConvOp::kMaxSpacing) {
      return absl::InvalidArgumentError(absl::StrFormat("%s has %d; it must be from %d to %d",
                                                        field, value, least, ConvOp::kMaxSpacing));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ConvOp::Validate() const {
  ABSL_RETURN_IF_ERROR(ValidateShapes(x.shape, weight.shape));
  ABSL_RETURN_IF_ERROR(ValidateChannels(x.shape.sizes().back(), weight.shape, groups));
  if (bias) {
    ABSL_RETURN_IF_ERROR(ExpectShape("bias", bias->shape, {weight.shape[0]}, "[outputs]"));
  }
  ABSL_RETURN_IF_ERROR(ValidateSpacing("stride", stride, AxesOf(*this), 1));
  ABSL_RETURN_IF_ERROR(ValidateSpacing("padding", padding, AxesOf(*this), 0));
  ABSL_RETURN_IF_ERROR(ValidateSpacing("dilation", dilation, AxesOf(*this), 1));
  const Convolution convolution = ConvolutionOf(*this);
  for (int i = 0; i < AxesOf(*this); ++i) {
    const ConvAxis& axis = convolution.axes[ImageAxis(*this, i)];
    const int64_t padded = x.shape[i + 1] + 2 * axis.padding;
    if (axis.reach() > padded) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "on axis %d of x, a kernel of %d with dilation %d spans %d, but x with its padding has "
          "only %d",
          i + 1, axis.kernel, axis.dilation, axis.reach(), padded));
    }
  }
  return ResultShape().status();
}

absl::StatusOr<Shape> ConvOp::ResultShape() const {
  const Image out = ConvolutionOf(*this).ResultFor(InputOf(*this));
  std::vector<int64_t> sizes(x.shape.rank(), out.batch);
  for (int i = 0; i < AxesOf(*this); ++i) sizes[i + 1] = out.size[ImageAxis(*this, i)];
  sizes.back() = out.channels;
  return Shape::Make("the result", sizes);
}

absl::StatusOr<Tensor> ConvOp::Run(Backend& backend) const {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, ResultShape());
  ABSL_ASSIGN_OR_RETURN(Tensor out, backend.workspace().NewTensor(out_dtype, shape));
  if (out.bytes() == 0) return out;
  const Workspace::Scope scope(backend.workspace());
  ConvStep step{.convolution = ConvolutionOf(*this), .in = InputOf(*this)};
  step.weight = step.convolution.WeightAt(weight.data, weight.dtype);
  if (bias) {
    ABSL_ASSIGN_OR_RETURN(const Tensor wide, backend.As(DType::kF32, *bias));
    step.bias = wide.floats();
  }
  step.out = step.convolution.ResultFor(step.in);
  step.out.data = out.data;
  step.out.dtype = out.dtype;
  ABSL_RETURN_IF_ERROR(backend.Convolve(step));
  return out;
}

}  // namespace ternd
