// Sums across a warp, in a fixed order.
#pragma once

#include "backend/cuda/launch.cuh"

namespace aegis::gpu {

__device__ __forceinline__ uint32_t warp_sum(uint32_t value) {
  return __reduce_add_sync(kAllLanes, value);
}

__device__ __forceinline__ double warp_sum(double value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

/// Adds the arrays of lanes that are `kDistance` apart, then half as far, down to `kNearest`. At
/// each step the lower lane keeps the lower half of the sums, in front, and the other lane the
/// upper half. Every entry goes through the same tree, so its bits do not depend on its index.
template <int kDistance, int kNearest, int kCount>
__device__ __forceinline__ void fold_lanes(double* values, int lane) {
  const bool upper = (lane & kDistance) != 0;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const double low = values[i];
    const double high = values[i + kCount / 2];
    values[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kDistance);
  }
  if constexpr (kDistance > kNearest) fold_lanes<kDistance / 2, kNearest, kCount / 2>(values, lane);
}

}  // namespace aegis::gpu
