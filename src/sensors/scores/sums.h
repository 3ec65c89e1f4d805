// The attention identities, taken from the backward pass's fp32 accumulators.
//
// For each drawn group, a kernel calls `attention::add_key` for every key and channel and
// `add_query` for every query and channel, and adds the totals to `Backward::sums`. The gradients
// that it passes are scaled and struck, but not rounded. It notes values that are not finite with
// `attention::note_if_bad`, which it need only do where a total is not finite.
#pragma once

#include "sensors/attention/identities.h"
#include "sensors/scores/kernels.h"

namespace aegis::scores {

/// What one query's P and dS sum to after their rounding to 16 bits. With exact arithmetic that is
/// 1 and 0. Knowing it takes that rounding out of the identities for dV and dK.
struct RowSums {
  float p = 1;
  float ds = 0;  ///< Times the scale.
};

AEGIS_HD attention::Rounding rounding_of(DType dtype) {
  return {format_of(dtype).unit, format_of(dtype).quantum() / 2, false};
}

AEGIS_HD attention::Weights<float> weights_of(const Problem& problem, const Group& group) {
  return {problem, group, rounding_of(problem.dtype())};
}

struct QueryRow {
  attention::QueryRow<float> shared;
  float ds;
};

/// `dot` and `squares` are the sums over channels of dO O and of its square.
AEGIS_HD QueryRow query_row(const attention::Weights<float>& weights, float lse, float dot,
                            float squares, RowSums sums = {}) {
  QueryRow row{{weights, lse, dot, squares}, sums.ds};
  row.shared.live = sums.p;
  return row;
}

/// Adds one channel of one query. That channel's sums are `stride` apart.
AEGIS_HD void add_query(float* sums, int stride, const attention::Weights<float>& weights,
                        const QueryRow& row, float q, float dq, float o, float grad_o) {
  attention::add_query(sums, stride, weights, row.shared, q, dq, o, grad_o);
  sums[(attention::kResidual + attention::kKeys) * stride] -= q * row.ds;
}

}  // namespace aegis::scores
