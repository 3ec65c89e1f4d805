// The four identities and their round-off, written once for host and device.
//
// Per head group and channel, summed over positions:
//   kValues   sum dV = sum dO           as each row of P sums to one
//   kKeys     sum dK = 0                as each row of dS sums to zero
//   kQueries  sum Q dQ = sum K dK       as both are the same form in dS
//   kOutputs  sum V dV = sum O dO       as both are the same form in P
#pragma once

#include "sensors/attention/problem.h"

namespace aegis::attention {

enum Identity : uint8_t { kValues, kKeys, kQueries, kOutputs, kIdentities };
inline constexpr uint32_t kAllIdentities = (1U << kIdentities) - 1;

/// A channel has three sums for each identity, at these offsets. Independent errors grow with the
/// root of the energy, and errors that all positions share grow with the level, which is one side's
/// plain sum.
inline constexpr int kResidual = 0;
inline constexpr int kEnergy = kIdentities;
inline constexpr int kLevel = 2 * kIdentities;
inline constexpr int kSums = 3 * kIdentities;

/// What a pass notices besides the sums.
enum Note : uint32_t {
  kSwampedRow = 1,  ///< A row with a gradient whose mask is so large that it absorbed the scores.
  kBadInput = 2,    ///< These four say which tensors hold a NaN or an infinity.
  kBadGradOut = 4,
  kBadForward = 8,
  kBadBackward = 16,
  kHugeValue = 32,  ///< These two come from `note_if_huge`.
  kHugeOutput = 64,
};

AEGIS_HD uint32_t note_if_bad(int part, double value) {
  if (is_finite(value)) return 0;
  if (part == kDO) return kBadGradOut;
  return part < kO ? kBadInput : part == kO ? kBadForward : kBadBackward;
}

/// O is a mean of V, so it cannot be huge alone. Its identity would miss that, since a huge O
/// overflows the next normalisation and so gets no gradient. The squares of both limits overflow
/// fp32, so the pass in fp64 sees every such number.
AEGIS_HD uint32_t note_if_huge(int part, double value) {
  if (part == kV && fabs(value) >= 0x1p65) return kHugeValue;
  return part == kO && fabs(value) >= 0x1p80 ? uint32_t{kHugeOutput} : 0;
}

/// From here up, a log-sum-exp in fp32 no longer makes its row of P sum to one.
inline constexpr float kSwampedLse = 0x1p18F;

/// How the program's kernel rounds.
struct Rounding {
  double unit = 0;
  /// The absolute error of a result near zero.
  double tiny = 0;
  /// Whether gradients are rounded after each tile, as in PyTorch's CPU kernel.
  bool narrow_sums = false;
};

/// A group's factors on the energies.
template <typename Real>
struct Weights {
  AEGIS_HD Weights(const Problem& problem, const Group& group, const Rounding& rounding) {
    const auto keys = static_cast<double>(group.keys);
    const double small = rounding.tiny / rounding.unit;
    const double factor = problem.rule.scale;
    const int64_t tile = group.queries >= 768 ? 256 : group.queries >= 192 ? 64 : 32;
    const int64_t tiles = problem.heads / problem.kv_heads * ceil_div(group.queries, tile);
    scale = static_cast<Real>(factor);
    floor = static_cast<Real>(small * small * (problem.dtype() == DType::kFloat16 ? 1 : keys));
    row_floor = static_cast<Real>(small * small * keys * (1 + factor * factor));
    row = static_cast<Real>(1 + small * keys * small * keys);
    lse = static_cast<Real>(0x1p-23 / rounding.unit);
    key = static_cast<Real>(rounding.narrow_sums ? 1 + static_cast<double>(tiles) / 2 : 1);
    query = static_cast<Real>(rounding.narrow_sums ? 1 + keys / 512 : 1);
    per_channel = static_cast<Real>(1 / static_cast<double>(problem.value_width));
  }

  Real scale, floor, row_floor, row, lse, key, query, per_channel;
};

/// What all channels of one query share.
template <typename Real>
struct QueryRow {
  /// `dot` and `squares` are the sums over channels of dO O and of its square.
  AEGIS_HD QueryRow(const Weights<Real>& weights, Real lse, Real dot, Real squares) {
    const Real size = lse < 0 ? -lse : lse;
    const bool infinite = size > static_cast<Real>(format_of(DType::kFloat32).max);
    // Kernels mark a fully masked row with either of these, and give it no weight.
    live = infinite || (lse == 0 && squares == 0) ? 0 : 1;
    notes =
        (!infinite || lse < 0) && size >= kSwampedLse && squares != 0 ? uint32_t{kSwampedRow} : 0;
    const Real drift = size >= kSwampedLse ? 0 : size * weights.lse;
    gain = weights.row + drift * drift;
    // The backward pass takes dO.O from the rounded O, which leaves the row of dS with a sum of
    // this size. It reaches dK through Q, and is far larger than the rounding of dK itself.
    level = weights.scale * dot;
    leak = gain * (weights.scale * weights.scale * squares + level * level) + weights.row_floor;
    // The rounding of P reaches a channel of O in full even where its values cancel.
    typical = gain * squares * weights.per_channel;
  }

  Real live, gain, level, leak, typical;
  uint32_t notes;
};

/// One instruction on a GPU, whose compiler is told not to fuse on its own.
template <typename Real>
AEGIS_HD Real multiply_add(Real a, Real b, Real c) {
#ifdef __CUDA_ARCH__
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

/// Adds one channel of one query. That channel's sums are `stride` apart.
template <typename Real>
AEGIS_HD void add_query(Real* sums, int stride, const Weights<Real>& weights,
                        const QueryRow<Real>& row, Real q, Real dq, Real o, Real grad_o) {
  const auto add = [&](int sum, Real a, Real b) {
    sums[sum * stride] = multiply_add(a, b, sums[sum * stride]);
  };
  const Real grad_energy = row.gain * grad_o * grad_o;
  add(kResidual + kValues, -row.live, grad_o);
  sums[(kEnergy + kValues) * stride] += grad_energy;
  add(kLevel + kValues, row.live, grad_o);
  add(kEnergy + kKeys, q * q, row.leak);
  add(kLevel + kKeys, q, row.level);
  add(kResidual + kQueries, q, dq);
  add(kEnergy + kQueries, weights.query * (q * q), multiply_add(dq, dq, weights.floor));
  add(kLevel + kQueries, q, dq);
  add(kResidual + kOutputs, -o, grad_o);
  sums[(kEnergy + kOutputs) * stride] +=
      multiply_add(grad_energy, multiply_add(o, o, weights.floor), row.typical);
  add(kLevel + kOutputs, o, grad_o);
}

template <typename Real>
AEGIS_HD void add_key(Real* sums, int stride, const Weights<Real>& weights, Real k, Real dk, Real v,
                      Real dv) {
  const auto add = [&](int sum, Real a, Real b) {
    sums[sum * stride] = multiply_add(a, b, sums[sum * stride]);
  };
  const Real dk_energy = weights.key * multiply_add(dk, dk, weights.floor);
  const Real dv_energy = weights.key * multiply_add(dv, dv, weights.floor);
  sums[(kResidual + kValues) * stride] += dv;
  sums[(kEnergy + kValues) * stride] += dv_energy;
  sums[(kResidual + kKeys) * stride] += dk;
  sums[(kEnergy + kKeys) * stride] += dk_energy;
  add(kResidual + kQueries, -k, dk);
  add(kEnergy + kQueries, k * k, dk_energy);
  add(kResidual + kOutputs, v, dv);
  add(kEnergy + kOutputs, v * v, dv_energy);
}

/// Whether a channel's fp32 sums overflowed or underflowed. A pass then takes them again in fp64,
/// and only then looks for values that are not finite.
AEGIS_HD bool out_of_range(const float* sums, int stride) {
  bool out = false;
  for (int identity = 0; identity < kIdentities; ++identity) {
    const float energy = sums[(kEnergy + identity) * stride];
    const float residual = sums[(kResidual + identity) * stride];
    out |= !(energy < 1e37F) || (energy < 1e-33F && residual != 0);
  }
  return out;
}

/// The least tolerance, in units of rounding times the size of the terms.
inline constexpr double kTolerance = 5;

/// Fitted to real models. Neighbouring rows share part of their error, which the energy does not
/// see, and more so the longer the sequence. A sink's row of dV is one long sum that cancels.
AEGIS_HD double tolerance_of(int identity, const Group& group, const Rounding& rounding) {
  const double growth = sqrt(cbrt(fmax(static_cast<double>(group.queries) / 128, 1.0)));
  const double factor = identity == kKeys ? 1 : identity == kValues ? 1.3 * growth : growth;
  return kTolerance * factor * rounding.unit;
}

/// One channel's residual over its tolerance.
AEGIS_HD double score_of(const double* sums, int stride, int identity, double tolerance) {
  const double residual = fabs(sums[(kResidual + identity) * stride]);
  if (residual == 0) return 0;
  const double level = sums[(kLevel + identity) * stride];
  const double size = sqrt(sums[(kEnergy + identity) * stride] + level * level);
  const double score = residual / (tolerance * size);
  return is_finite(score) ? score : INFINITY;
}

/// The identities that a group can be held to, of those that hold for its call.
AEGIS_HD uint32_t usable(uint32_t identities, uint32_t notes) {
  return (notes & kSwampedRow) != 0 ? identities & 1U << kQueries : identities;
}

enum class Finiteness : uint8_t { kFinite, kExcused, kWrong };

/// A bad O spoils the loss and so dO, and must not be excused by that.
AEGIS_HD Finiteness finiteness(uint32_t notes, bool own_forward) {
  if ((notes & kBadInput) != 0) return Finiteness::kExcused;
  if ((notes & kBadForward) != 0) return own_forward ? Finiteness::kWrong : Finiteness::kExcused;
  if (own_forward && (notes & (kHugeValue | kHugeOutput)) == kHugeOutput) return Finiteness::kWrong;
  if ((notes & kBadGradOut) != 0) return Finiteness::kExcused;
  return (notes & kBadBackward) != 0 ? Finiteness::kWrong : Finiteness::kFinite;
}

}  // namespace aegis::attention
