#include "kernels/ops/linear.h"

#include <cstdint>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace ternd {

absl::StatusOr<Shape> LinearOp::ResultShape() const {
  std::vector<int64_t> sizes(x.shape.sizes().begin(), x.shape.sizes().end());
  sizes.back() = weight.rows;
  return Shape::Make("the result", sizes);
}

absl::Status LinearOp::Validate() const {
  if (x.shape.rank() == 0 || x.shape.sizes().back() != weight.columns) {
    return absl::InvalidArgumentError(
        absl::StrFormat("x has shape %v; its last size must be %d, the inputs of weight [%d, %d]",
                        x.shape, weight.columns, weight.rows, weight.columns));
  }
  return ResultShape().status();
}

absl::StatusOr<Tensor> LinearOp::Run(Backend& backend) const {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, ResultShape());
  ABSL_ASSIGN_OR_RETURN(Tensor out, backend.workspace().NewTensor(out_dtype, shape));
  if (out.bytes() == 0) return out;
  const Workspace::Scope scope(backend.workspace());
  ABSL_ASSIGN_OR_RETURN(const Operand operand,
                        backend.Prepare(x.AsMatrix(), weight.resident->precision()));
  ABSL_RETURN_IF_ERROR(backend.Project(operand, *weight.resident, StoreEpilogue{out.AsMatrix()}));
  return out;
}

}  // namespace ternd
