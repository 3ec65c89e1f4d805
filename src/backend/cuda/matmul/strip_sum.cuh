// One thread's share of a weighted sum, finite and precise over the whole range of its terms.
#pragma once

#include "backend/cuda/reduce.cuh"
#include "backend/cuda/runs.cuh"
#include "sensors/matmul/checksum.h"

namespace aegis::gpu {

/// Operand sums of 16-bit numbers are taken in fp32, with the weights scaled by this. Up to 32
/// terms then cannot overflow. Nor is anything lost to underflow: a bf16 is a multiple of 2^-133
/// and a weight of 2^-10, so every term is a multiple of fp32's least step.
inline constexpr float kHeadroom = 0x1p-6F;

/// Lines loaded at once. Wide types take fewer bytes, which leaves registers for sums in fp64.
AEGIS_HD constexpr int lines_ahead(DType dtype) {
  return size_of(dtype) == 2 ? 8 : 8 / size_of(dtype);
}

/// The weight of a strip's element is `lines[line * line_step] * run[column]`.
struct StripWeights {
  const float* lines;
  int line_step;
  const float* run;
};

/// A fingerprint of stored output is the sum, modulo 2^32, of its words times an odd factor for
/// each row. A change within one word always shows. This gives the share of words of one row.
__device__ __forceinline__ uint32_t print_of(uint32_t sum_of_words, float row_weight) {
  return sum_of_words * (bits_as<uint32_t>(row_weight) >> 13 | 1);
}

template <DType kType>
__device__ __forceinline__ uint32_t print_of(const Run<kType>& run, float row_weight) {
  static_assert(Run<kType>::kWords == 4);
  return print_of(run.words[0] + run.words[1] + run.words[2] + run.words[3], row_weight);
}

struct IgnoreRun {
  template <typename AnyRun>
  __device__ __forceinline__ void operator()(int /*line*/, const AnyRun& /*run*/) const {}
};

/// Sums in `Real`, `kAhead` lines at a time, and shows each run to `visit(line, run)`.
template <typename Real, DType kType, int kLines, int kAhead, typename Source, typename Visit>
__device__ __forceinline__ Sum sum_lines(const Source& source, StripWeights weights, Visit visit) {
  Real values[kRun] = {};
  Real energies[kRun] = {};
#pragma unroll 1
  for (int first = 0; first < kLines; first += kAhead) {
    Run<kType> runs[kAhead];
    source.load(first, runs);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const Real weight = weights.lines[(first + i) * weights.line_step];
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const Real term = weight * runs[i][j];
        values[j] += term;
        energies[j] = fma(term, term, energies[j]);
      }
      visit(first + i, runs[i]);
    }
  }
  Real value = 0;
  Real energy = 0;
#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    const Real weight = weights.run[j];
    value = fma(weight, values[j], value);
    energy = fma(weight * weight, energies[j], energy);
  }
  return {value, energy};
}

/// Sums in fp32, and again in fp64 in the rare case that the squares leave fp32's range.
template <DType kType, int kLines, int kAhead, typename Source, typename Visit>
__device__ __forceinline__ Sum guarded_sum(const Source& source, StripWeights weights,
                                           Visit visit) {
  constexpr uint32_t kMagnitudes = Run<kType>::kElementBytes == 2 ? 0x7FFF7FFF : 0x7FFFFFFF;
  uint32_t bits = 0;
  const Sum sum = sum_lines<float, kType, kLines, kAhead>(source, weights,
                                                          [&](int line, const Run<kType>& run) {
#pragma unroll
                                                            for (const uint32_t word : run.words)
                                                              bits |= word;
                                                            visit(line, run);
                                                          });
  const bool all_zero = (bits & kMagnitudes) == 0;
  if (all_zero || (sum.energy >= 0x1p-80 && is_finite(sum.energy))) return sum;
  return sum_lines<double, kType, kLines, 1>(source, weights, IgnoreRun{});
}

/// The sum and the exact energy of `kLines` lines, which `source` loads as `Strip` does. An fp32
/// output has so little round-off of its own that it is summed in fp64.
template <DType kType, int kLines, typename Source>
__device__ __forceinline__ Sum strip_sum(const Source& source, StripWeights weights) {
  constexpr int kAhead = lines_ahead(kType);
  if constexpr (Run<kType>::kElementBytes == 2) {
    return guarded_sum<kType, kLines, kAhead>(source, weights, IgnoreRun{});
  } else {
    return sum_lines<double, kType, kLines, kAhead>(source, weights, IgnoreRun{});
  }
}

/// The same for 16-bit output, `kAhead` lines at a time. Adds their fingerprint to `print`.
template <DType kType, int kLines, int kAhead, typename Source>
__device__ __forceinline__ Sum printed_sum(const Source& source, StripWeights weights,
                                           uint32_t& print) {
  return guarded_sum<kType, kLines, kAhead>(source, weights, [&](int line, const Run<kType>& run) {
    print += print_of(run, weights.lines[line * weights.line_step]);
  });
}

__device__ __forceinline__ Sum warp_sum(Sum sum) {
  return {warp_sum(sum.value), warp_sum(sum.energy)};
}

}  // namespace aegis::gpu
