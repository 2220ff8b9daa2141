// Stands in for the CUDA backend in a build with TERND_CUDA=OFF.
#include "kernels/cuda/cuda_device.h"

namespace ternd {

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int /*index*/) {
  return absl::NotFoundError("this program was built without CUDA");
}

}  // namespace ternd
