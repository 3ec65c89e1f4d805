// One warp's sums of a square of an operand: up to `kBlock` lines by `kBlock` of the depth. For
// each depth it stores the weighted sum over the lines, and zeros beyond the square.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "backend/cuda/reduce.cuh"
#include "backend/cuda/runs.cuh"
#include "sensors/matmul/checksum.h"
#include "sensors/product/factor.h"

namespace aegis::gpu {

/// Band sums are fp32, times this, so that only `kBlock` terms of the largest size and of one sign
/// overflow. Nor does a bf16 underflow: with its weight it stays a multiple of fp32's least step.
inline constexpr float kBandHeadroom = 0x1p-7F;

/// A warp reads two rows of a square at a time, each as 16 runs.
inline constexpr int kLanesPerRow = kBlock / kRun;
inline constexpr int kRowsPerWarp = kWarp / kLanesPerRow;

__device__ __forceinline__ int lane_in_warp() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int row_of_lane() { return lane_in_warp() / kLanesPerRow; }
__device__ __forceinline__ int col_of_lane() { return lane_in_warp() % kLanesPerRow * kRun; }

template <typename Code>
struct alignas(least(16, kRun * sizeof(typename Code::Bits))) PackedRun {
  static constexpr int kBytes = sizeof(typename Code::Bits);
  /// Runs that a lane has in flight, which take 32 registers.
  static constexpr int kAhead = 16 / kBytes;

  uint32_t words[kRun * kBytes / 4];

  /// Elements 2i and 2i + 1.
  [[nodiscard]] __device__ __forceinline__ float2 pair(int i) const {
    if constexpr (kBytes == 1) {
      const auto two = static_cast<uint16_t>(words[i / 2] >> i % 2 * 16);
      constexpr auto kFormat = std::is_same_v<Code, E4M3> ? __NV_E4M3 : __NV_E5M2;
      return __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, kFormat));
    } else if constexpr (std::is_same_v<Code, Float16Code>) {
      return __half22float2(
          __half2_raw{static_cast<uint16_t>(words[i]), static_cast<uint16_t>(words[i] >> 16)});
    } else if constexpr (kBytes == 2) {
      return {bits_as<float>(words[i] << 16), bits_as<float>(words[i] & 0xFFFF0000)};
    } else {
      return {bits_as<float>(words[2 * i]), bits_as<float>(words[2 * i + 1])};
    }
  }
};

/// Whether a view's rows are whole runs that can be loaded as vectors.
template <typename Code>
__device__ __forceinline__ bool is_packed(const Matrices& view) {
  const uintptr_t offsets =
      reinterpret_cast<uintptr_t>(view.data) | view.row_stride * PackedRun<Code>::kBytes;
  return view.col_stride == 1 && view.cols % kRun == 0 && offsets % alignof(PackedRun<Code>) == 0;
}

/// Calls `visit(row, run)` for this lane's runs in the first `rows` rows of a packed view, or in a
/// few more. What lies outside the view is zero.
template <typename Code, typename Visit>
__device__ __forceinline__ void visit_runs(const Matrices& view, int rows, Visit visit) {
  using Packed = PackedRun<Code>;
  const int64_t step = kRowsPerWarp * view.row_stride;
  const auto* next = static_cast<const typename Code::Bits*>(view.data) +
                     row_of_lane() * view.row_stride + col_of_lane();
  const int end = col_of_lane() < view.cols ? static_cast<int>(view.rows) : 0;
#pragma unroll 1
  for (int first = 0; first < rows; first += Packed::kAhead * kRowsPerWarp) {
    const int mine = first + row_of_lane();
    Packed runs[Packed::kAhead];
#pragma unroll
    for (int i = 0; i < Packed::kAhead; ++i, next += step) {
      runs[i] = {};
      if (mine + i * kRowsPerWarp < end) runs[i] = *reinterpret_cast<const Packed*>(next);
    }
#pragma unroll
    for (int i = 0; i < Packed::kAhead; ++i) visit(mine + i * kRowsPerWarp, runs[i]);
  }
}

template <typename Code>
__device__ __forceinline__ void sum_along_depth(const Matrices& square, const float* factors,
                                                float* sums) {
  float mine[kRun] = {};
  visit_runs<Code>(square, static_cast<int>(square.rows), [&](int line, const auto& run) {
    const float factor = factors[line];
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const float2 values = run.pair(i / 2);
      mine[i] = fmaf(values.x, factor, mine[i]);
      mine[i + 1] = fmaf(values.y, factor, mine[i + 1]);
    }
  });
#pragma unroll
  for (float& sum : mine) sum += __shfl_xor_sync(kAllLanes, sum, kLanesPerRow);
  *reinterpret_cast<float4*>(sums + col_of_lane() + 4 * row_of_lane()) =
      row_of_lane() == 0 ? float4{mine[0], mine[1], mine[2], mine[3]}
                         : float4{mine[4], mine[5], mine[6], mine[7]};
}

template <typename Code>
__device__ __forceinline__ void sum_across_depth(const Matrices& square, const float* factors,
                                                 float* sums) {
  float mine[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) mine[i] = factors[col_of_lane() + i];
  visit_runs<Code>(square.transposed(), kBlock, [&](int k, const auto& run) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const float2 values = run.pair(i / 2);
      sum = fmaf(values.y, mine[i + 1], fmaf(values.x, mine[i], sum));
    }
#pragma unroll
    for (int distance = kLanesPerRow / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (col_of_lane() == 0) sums[k] = sum;
  });
}

template <typename Code>
__device__ __forceinline__ void sum_in_any_layout(const Matrices& square, const float* factors,
                                                  float* sums) {
  const auto* data = static_cast<const typename Code::Bits*>(square.data);
#pragma unroll 1
  for (int k = lane_in_warp(); k < kBlock; k += kWarp) {
    const int lines = k < square.cols ? static_cast<int>(square.rows) : 0;
    double sum = 0;
#pragma unroll 4
    for (int line = 0; line < lines; ++line)
      sum += double{factors[line]} *
             Code::decode(data[line * square.row_stride + k * square.col_stride]);
    sums[k] = static_cast<float>(sum);
  }
}

/// `factors` is the warp's shared memory, with room for `kBlock` values.
__device__ __forceinline__ void sum_square(const Factor& square, const Weights& weights,
                                           float* factors, float* sums) {
  const Matrices& values = square.values;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kBlock / kWarp; ++i) {
    const int line = i * kWarp + lane_in_warp();
    factors[line] =
        line < values.rows ? kBandHeadroom * weights.values[line] * square.scale({0, line, 0}) : 0;
  }
  __syncwarp();
  square.with_code([&](auto code) {
    using Code = decltype(code);
    if (is_packed<Code>(values)) {
      sum_along_depth<Code>(values, factors, sums);
    } else if (is_packed<Code>(values.transposed())) {
      sum_across_depth<Code>(values, factors, sums);
    } else {
      sum_in_any_layout<Code>(values, factors, sums);
    }
  });
}

}  // namespace aegis::gpu
