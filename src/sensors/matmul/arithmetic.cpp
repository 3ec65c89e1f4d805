#include "sensors/matmul/arithmetic.h"

#include <algorithm>

#include "sensors/matmul/call.h"

namespace aegis {
namespace {

/// Standard deviations of the modelled round-off that pass, the weights' own size included.
constexpr double kDeviations = 9;
/// The rms of the relative error of rounding to nearest, in units of its maximum.
constexpr double kRoundingNoise = 0.43;
/// The variance that the checksum's own additions contribute, in squared units of rounding.
constexpr double kOwnVariance = 25;
/// Short sums have sensitivity to spare, and long tails: a few terms decide their scale.
constexpr double kLeastNoise = 8;
/// The length of the sums that a CPU's BLAS keeps in one accumulator, fitted to real operands.
constexpr double kLongestBlock = 768;
/// Results of fp64 whose squares would underflow are not told from zero.
constexpr double kLeastFloor = 1e-150;

/// What a tensor core's cuts leave in each step, after the bias that is predicted.
double drift_per_step(const Arithmetic& arithmetic, const Matrices& a) {
  constexpr int64_t kWidestLayer = 16384;
  if (!arithmetic.in_order) return 0.16;
  // A sum over tokens, as in a weight gradient, or over a vocabulary has many small terms of one
  // sign, and each is cut by itself. `Drift` knows only the cuts of the partial sums.
  const bool over_tokens = a.row_stride == 1 && a.col_stride != 1;
  return over_tokens || a.cols > kWidestLayer ? 0.1 : 0.03;
}

/// In units of rounding, times the norm of the outputs and of their products.
double accumulation_noise(const Arithmetic& arithmetic, const Matrices& a) {
  const auto depth = static_cast<double>(a.cols);
  if (arithmetic.truncating_step == 0) {
    // Partial sums are a Brownian bridge, and each addition rounds one of them.
    const double chain = arithmetic.blocked ? std::min(depth, kLongestBlock) + depth / 16 : depth;
    return std::sqrt(0.04 * chain + kOwnVariance);
  }
  // Cuts toward zero add up with the number of steps, and not with its root.
  const double steps = depth / arithmetic.truncating_step;
  const double drift = drift_per_step(arithmetic, a) * steps;
  return std::sqrt(drift * drift + 0.3 * steps + kOwnVariance);
}

}  // namespace

std::string to_string(Route route) {
  constexpr const char* kNames[] = {"fused", "wide", "own"};
  return kNames[static_cast<int>(route)];
}

Tolerance tolerance_for(const Matmul& call, Route route, const Arithmetic& arithmetic,
                        double widening) {
  const Format output = format_of(call.a.dtype);
  const Format accumulator = format_of(accumulator_of(call.a.dtype));
  const Matrices a = as_matrices(call.a);
  const auto depth = static_cast<double>(a.cols);
  const double deviations = kDeviations * widening;

  Tolerance tolerance;
  tolerance.sees_accumulator = route != Route::kOwn;
  tolerance.alpha = call.alpha;
  tolerance.beta = has_addend(call) ? call.beta : 0;

  double noise = accumulator.unit * std::max(accumulation_noise(arithmetic, a), kLeastNoise);
  if (arithmetic.fraction_bits < 23 && arithmetic.rounding.dropped_bits == 0) {
    noise += std::ldexp(0.5, -arithmetic.fraction_bits);
  }
  tolerance.relative = deviations * noise;
  if (arithmetic.truncating_step != 0 && !arithmetic.in_order) {
    // A split of K has a smaller bias, by how much is unknown, so take half.
    tolerance.gain = 1 - accumulator.unit * depth / arithmetic.truncating_step / 8;
  }
  // PyTorch gives some bf16 calls on a CPU to the kernel that flushes, and does not say which.
  const bool may_flush = arithmetic.flushes || (route == Route::kOwn && arithmetic.blocked &&
                                                call.a.dtype == DType::kBFloat16);
  // Each of the terms may be lost.
  const double underflow = may_flush ? (2 + std::sqrt(depth) / 4) * accumulator.min_normal
                                     : std::sqrt(depth) * accumulator.quantum() / 2;
  tolerance.floor = std::max(deviations * kBlock * underflow, kLeastFloor);

  const double roundings = (route == Route::kOwn && has_epilogue(call) ? 2 : 1) +
                           (arithmetic.narrow_partial_sums ? 1 : 0);
  tolerance.stored_relative = deviations * kRoundingNoise * output.unit * std::sqrt(roundings);
  const bool output_flushes = arithmetic.flushes && call.a.dtype != DType::kFloat16;
  tolerance.stored_floor =
      std::max(deviations * kBlock * (output_flushes ? output.min_normal : output.quantum()) / 2,
               kLeastFloor);
  const Matrices out = as_matrices(call.out);
  tolerance.overflowing_norm =
      output.max * std::sqrt(least(out.rows, kBlock) * least(out.cols, kBlock));
  return tolerance;
}

}  // namespace aegis
