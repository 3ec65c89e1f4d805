// The forward pass's running softmax over a thread's two rows, each of which four lanes share.
#pragma once

#include "backend/cuda/scores/scores.cuh"

namespace aegis::gpu::flash {

class Softmax {
 public:
  Print<Axis::kKey> print;

  /// Turns a tile's scores into weights. `scale` is positive, and includes log2(e).
  template <bool kPrinted, int kCount>
  __device__ __forceinline__ void add(float (&scores)[kCount], float scale) {
    // Two chains for each row, since one would wait for its own latency.
    float most[4];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      most[i % 4] = i < 4 ? scores[i] : fmaxf(most[i % 4], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(most[2 * half], most[2 * half + 1]);
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      top = fmaxf(top_[half], top * scale);
      factor_[half] = hopper::power_of_two(top_[half] - top);
      top_[half] = top;
      sum_[half] *= factor_[half];
    }
    if constexpr (kPrinted) print.add(scores);
    exponentiate(scores, scale, [&](int i) { return -top_[half_of(i)]; });
    // In the order in which the two spans' exponentials end.
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum_[half_of(i)] += scores[i ^ kCount / 2];
  }

  /// Brings the output of earlier tiles to the scale of the last or, after `close`, normalises it.
  template <int kCount>
  __device__ __forceinline__ void rescale(float (&out)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= factor_[half_of(i)];
  }

  __device__ __forceinline__ void close() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum_[half] += __shfl_xor_sync(kAllLanes, sum_[half], 1);
      sum_[half] += __shfl_xor_sync(kAllLanes, sum_[half], 2);
      factor_[half] = hopper::reciprocal(sum_[half]);
    }
  }

  /// After `close`. The logarithm is natural.
  [[nodiscard]] __device__ __forceinline__ float lse(int half) const {
    return fmaf(top_[half], static_cast<float>(1 / kLog2E), logf(sum_[half]));
  }

 private:
  float top_[2] = {-INFINITY, -INFINITY};  ///< The largest scaled score so far.
  float sum_[2] = {};                      ///< Over this lane's columns until `close`.
  float factor_[2] = {};
};

}  // namespace aegis::gpu::flash
