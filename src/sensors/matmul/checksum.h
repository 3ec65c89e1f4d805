// The block checksum, and the one rule that says whether a block is over its tolerance.
//
// For a block C = A B and weight vectors s and t, s'Ct must equal (s'A)(Bt).
#pragma once

#include "core/matrices.h"

namespace aegis {

/// Random signs times distinct magnitudes from 1 to 1.25. With signs alone, half of all swapped
/// rows and half of all pairs of equal errors would cancel. Every value is exact in fp16.
struct Weights {
  alignas(16) float values[kBlock];
};

/// Draws that differ by a multiple of this give the same weights.
inline constexpr uint32_t kWeightDraws = 256;

/// The two draws of a check, from its random bits. Equal weights on both sides would not see a
/// transposed block.
AEGIS_HD uint32_t row_draw(uint32_t bits) { return bits & ~1U; }
AEGIS_HD uint32_t col_draw(uint32_t bits) { return bits >> 16 | 1U; }

/// The same draw gives the same weights in every process. The reference stays valid.
const Weights& weights_for(uint32_t draw);

/// How a kernel shortens fp32 operands, as TF32 does. The operand sums do the same, which keeps
/// that error out of the residual. The default changes nothing.
struct OperandRounding {
  uint32_t dropped_bits = 0;
  uint32_t increment = 0;
  uint32_t ties_to_even = 0;  ///< 0 or 1.

  /// Works on one word or on a vector of them. The word must not be a NaN.
  template <typename Word>
  [[nodiscard]] AEGIS_HD Word operator()(Word bits) const {
    return (bits + increment + (bits >> dropped_bits & ties_to_even)) >> dropped_bits
                                                                             << dropped_bits;
  }
};

/// A weighted sum, and the scale of its round-off. The energy is the sum of squares of the terms,
/// or an unbiased estimate of it from several weighted partial sums. Both are finite whenever the
/// terms are, over the whole range of fp32, and keep their precision near 1e-38.
struct Sum {
  double value = 0;
  double energy = 0;
};

/// Repeatable: the same block, route and weights give the same bits, whatever surrounds the block.
struct BlockSums {
  Sum product;      ///< Over k, of (s'A)[k] (Bt)[k].
  Sum addend;       ///< Of the addend, before beta; zero without one.
  Sum accumulator;  ///< Of the fp32 accumulators, before alpha; zero if the route cannot see them.
  Sum stored;       ///< Of the rounded output.
};

struct Tolerance {
  bool sees_accumulator = false;
  double alpha = 1;
  double beta = 0;
  double gain = 1;  ///< Tensor cores cut toward zero, which shrinks every output by this factor.
  double relative = 0;         ///< Round-off of the accumulation, as a share of the block's norm.
  double floor = 0;            ///< And from underflow.
  double stored_relative = 0;  ///< The same two for rounding the output.
  double stored_floor = 0;
  /// The norm of a block whose rms is the largest value of the output's type.
  double overflowing_norm = INFINITY;

  /// Whether the operands alone show that a right result is not finite.
  [[nodiscard]] AEGIS_HD bool overflows(const BlockSums& sums) const {
    return fabs(alpha) * fmax(fabs(sums.product.value), sqrt(sums.product.energy)) >
           overflowing_norm;
  }

  AEGIS_HD void widen(double factor) {
    relative *= factor;
    floor *= factor;
    stored_relative *= factor;
    stored_floor *= factor;
  }

  [[nodiscard]] AEGIS_HD double for_accumulator(const BlockSums& sums) const {
    return relative * sqrt(sums.product.energy + sums.accumulator.energy) + floor;
  }

  [[nodiscard]] AEGIS_HD double for_stored(const BlockSums& sums) const {
    const double output = sums.stored.energy + beta * beta * sums.addend.energy;
    return relative * sqrt(alpha * alpha * sums.product.energy + output) + fabs(alpha) * floor +
           stored_relative * sqrt(output) + stored_floor;
  }
};

inline constexpr double kNotJudged = -1;

/// The worst residual over its tolerance, so that a block is flagged above 1. It is infinite for a
/// non-finite result from finite inputs, and `kNotJudged` if the inputs were not finite or so large
/// that they explain it.
AEGIS_HD double score(const BlockSums& sums, const Tolerance& tolerance) {
  if (!is_finite(sums.product.energy)) return kNotJudged;
  const double expected = tolerance.gain * sums.product.value;
  double worst = kNotJudged;
  if (tolerance.sees_accumulator) {
    if (!is_finite(sums.accumulator.energy))
      return tolerance.overflows(sums) ? kNotJudged : INFINITY;
    worst = fabs(sums.accumulator.value - expected) / tolerance.for_accumulator(sums);
  }
  if (is_finite(sums.addend.energy)) {
    if (!is_finite(sums.stored.energy)) return tolerance.overflows(sums) ? worst : INFINITY;
    const double residual =
        sums.stored.value - tolerance.alpha * expected - tolerance.beta * sums.addend.value;
    worst = fmax(worst, fabs(residual) / tolerance.for_stored(sums));
  }
  return worst;
}

}  // namespace aegis
