// The fingerprint of a block of scores, written once for host and device.
//
// It is the sum of bits(S[q, k]) * weight<kQuery>(q) * weight<kKey>(k) modulo 2^64 over the
// unmasked scores of 128 queries, so neither the tiling nor the order of the sum matters.
//
// Modulo 2^32 the weights are powers of one generator of order 2^30. Within a block of up to
// `kMostKeys` keys they are therefore odd, all different, and never each other's negative, and n
// of them at equal distances sum to n times an odd number. As a score has only 32 bits, these
// always change the sum: any change to one score, a flipped bit in each of two, a swap of two, and
// one increment at every n-th query and m-th key.
#pragma once

#include "core/portable.h"

namespace aegis::scores {

inline constexpr int kBlockQueries = 128;
inline constexpr int64_t kMostKeys = int64_t{1} << 22;

enum class Axis : uint8_t { kQuery, kKey };

AEGIS_HD constexpr uint64_t power(uint64_t base, uint64_t exponent) {
  uint64_t result = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) result *= base;
  }
  return result;
}

inline constexpr uint64_t kKeyBase = 0x9E3779B97F4A7C15ULL;
template <Axis kAxis>
inline constexpr uint64_t kBase = kAxis == Axis::kKey ? kKeyBase : power(kKeyBase, 0x278DDE6D);

/// A weight has three factors, which follow a tensor core's accumulator. Of each span of 64
/// columns, a thread holds those that share bits 1 and 2, so `register_weight` is an immediate and
/// a score costs one widening multiply-add.
inline constexpr int kSpan = 64;
inline constexpr int kLaneBits = 6;

template <Axis kAxis>
AEGIS_HD constexpr uint32_t register_weight(int position) {
  return static_cast<uint32_t>(power(kBase<kAxis>, position & (kSpan - 1) & ~kLaneBits));
}

template <Axis kAxis>
AEGIS_HD constexpr uint64_t lane_weight(int position) {
  return power(kBase<kAxis>, position & kLaneBits);
}

/// The ratio of one span's weight to that of the span before, for running products.
template <Axis kAxis>
inline constexpr uint64_t kSpanStep = power(kBase<kAxis>, kSpan);

/// Positions count from the start of their sequence. Queries start again with each block.
template <Axis kAxis>
AEGIS_HD constexpr uint64_t span_weight(int64_t position) {
  const int64_t counted = kAxis == Axis::kQuery ? position % kBlockQueries : position;
  return power(kSpanStep<kAxis>, counted / kSpan);
}

template <Axis kAxis>
AEGIS_HD constexpr uint64_t weight(int64_t position) {
  const auto in_span = static_cast<int>(position % kSpan);
  return register_weight<kAxis>(in_span) * lane_weight<kAxis>(in_span) *
         span_weight<kAxis>(position);
}

/// The step for one score: the fp32 accumulator of Q K^T, before the scale. A masked score is left
/// out, or passed as +0.
AEGIS_HD uint64_t add_score(uint64_t sum, float score, uint32_t weight) {
  return sum + uint64_t{bits_as<uint32_t>(score)} * weight;
}

/// One term of the fingerprint of Q or K, which tells a changed input from a wrong score. `pair`
/// is channels `2 * index` and `2 * index + 1` of the row at `position` of its sequence.
AEGIS_HD constexpr uint64_t input_term(uint32_t pair, int index, int64_t position) {
  return pair * weight<Axis::kQuery>(index) * weight<Axis::kKey>(position);
}

}  // namespace aegis::scores
