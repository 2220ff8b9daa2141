#pragma once

namespace ternd::cuda {

// What to multiply a head by, given the sum of its squares.
__device__ inline float InverseRms(float squares, int head_dim, float eps) {
  return rsqrtf(squares * (1.0F / head_dim) + eps);
}

__device__ inline void Turn(float& x, float& y, float cos, float sin) {
  const float turned_x = x * cos - y * sin;
  y = x * sin + y * cos;
  x = turned_x;
}

}  // namespace ternd::cuda
