// What both passes do to the scores in their accumulators: mask, fingerprint and exponentiate.
#pragma once

#include <algorithm>

#include "backend/cuda/reduce.cuh"
#include "backend/cuda/scores/tiles.cuh"

namespace aegis::gpu::flash {

using scores::Axis;
using Target = scores::Strike::Target;

/// A bit for each of a thread's columns, in each of its two rows.
struct Mask {
  uint32_t rows[2];

  /// The bits of the thread's columns before column `end` of the tile, which may lie outside it.
  __device__ __forceinline__ static uint32_t before(int end, Thread thread) {
    const auto cols = static_cast<uint32_t>(std::clamp(end - thread.first_col(), 0, int{kTile}));
    return static_cast<uint32_t>((uint64_t{1} << (cols / 8 * 2 + std::min(cols % 8, 2U))) - 1);
  }

  template <int kCount>
  __device__ __forceinline__ void hide(float (&values)[kCount], float replacement) const {
    // Knowing that it is zero, the compiler would spend three instructions where one selects.
    float opaque[] = {replacement};
    hopper::pin(opaque);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((rows[half_of(i)] & 1U << (i / 4 * 2 + i % 2)) == 0) values[i] = opaque[0];
    }
  }
};

/// A thread's part of a fingerprint: for each of its rows, a sum over the columns, which lie along
/// `kAxis`. Spans are added from the last to the first, by Horner's rule.
template <Axis kAxis>
struct Print {
  static constexpr int kPerSpan = scores::kSpan / 2;

  struct Immediates {
    uint32_t of[kPerSpan] = {};

    __device__ constexpr Immediates() {
      for (int i = 0; i < kPerSpan; ++i)
        of[i] = scores::register_weight<kAxis>(accumulator_col(0, i));
    }
  };

  uint64_t rows[2] = {};

  /// Masked scores are +0. In the same basic block as the exponentials, the multiply-adds issue
  /// while those are under way.
  template <int kCount>
  __device__ __forceinline__ void add(const float (&values)[kCount]) {
    constexpr Immediates kWeights;
#pragma unroll
    for (int first = kCount - kPerSpan; first >= 0; first -= kPerSpan) {
      rows[0] *= scores::kSpanStep<kAxis>;
      rows[1] *= scores::kSpanStep<kAxis>;
#pragma unroll
      for (int i = 0; i < kPerSpan; ++i) {
        uint64_t& sum = rows[half_of(i)];
        sum = hopper::multiply_add(bits_as<uint32_t>(values[first + i]), kWeights.of[i], sum);
      }
    }
  }

  /// The factors that all of a row's scores share. `position` is the row's in its sequence.
  __device__ __forceinline__ static uint64_t row_weight(int position, Thread thread) {
    constexpr Axis kOther = kAxis == Axis::kKey ? Axis::kQuery : Axis::kKey;
    return scores::weight<kOther>(position) * scores::lane_weight<kAxis>(thread.first_col());
  }

  /// The thread's part, given the `row_weight` of each of its rows.
  [[nodiscard]] __device__ __forceinline__ uint64_t total(uint64_t upper, uint64_t lower) const {
    return rows[0] * upper + rows[1] * lower;
  }
};

/// Across the warp. Its adder has 32 bits, so the low word goes in halves that can carry.
__device__ __forceinline__ uint64_t sum_prints(uint64_t own) {
  const auto low = static_cast<uint32_t>(own);
  return (uint64_t{warp_sum(static_cast<uint32_t>(own >> 32))} << 32) +
         (uint64_t{warp_sum(low >> 16)} << 16) + warp_sum(low & 0xFFFF);
}

/// Replaces each score s by 2^(s * scale + offset(index)), span by span as `Print` takes them.
template <int kCount, typename Offset>
__device__ __forceinline__ void exponentiate(float (&values)[kCount], float scale, Offset offset) {
  constexpr int kPerSpan = scores::kSpan / 2;
#pragma unroll
  for (int first = kCount - kPerSpan; first >= 0; first -= kPerSpan) {
#pragma unroll
    for (int i = first; i < first + kPerSpan; ++i)
      values[i] = hopper::power_of_two(fmaf(values[i], scale, offset(i)));
  }
}

/// Where a tile of accumulators lies in the matrix that a strike describes.
struct Placement {
  int matrix;
  int row;
  int col;
  bool transposed = false;
};

/// The loop runs over a copy in local memory, because inlined faults take minutes to compile.
template <int kCount>
__device__ __forceinline__ void apply(const scores::Strike& strike, Target target,
                                      float (&values)[kCount], Placement at, Thread thread) {
  if (strike.target != target) return;
  float copy[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) copy[i] = values[i];
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const int down = accumulator_row(thread.index(), i);
    const int across = accumulator_col(thread.index(), i);
    copy[i] = strike.apply(target, copy[i], at.matrix, at.row + (at.transposed ? across : down),
                           at.col + (at.transposed ? down : across));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = copy[i];
}

}  // namespace aegis::gpu::flash
