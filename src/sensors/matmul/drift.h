// The bias of a tensor core that adds all of K in order, which the expected checksum shares.
#pragma once

#include "sensors/matmul/arithmetic.h"

namespace aegis {

/// Every step cuts the partial sum toward zero. So a term shrinks once for each step that it spends
/// in the accumulator, the first the most and the last not at all.
class Drift {
 public:
  Drift() = default;

  Drift(const Arithmetic& arithmetic, int64_t depth) {
    if (!arithmetic.in_order || arithmetic.truncating_step == 0) return;
    slope_ = kLossPerStep / arithmetic.truncating_step;
    first_ = 1 - slope_ * static_cast<double>(depth);
  }

  [[nodiscard]] bool present() const { return slope_ != 0; }

  /// What is left of term `k` at the end.
  [[nodiscard]] AEGIS_HD double gain(double k) const { return fma(slope_, k, first_); }

 private:
  /// Hopper adds on a grid of a quarter of the last bit, so a cut takes 3/8 of that bit on average:
  /// 0.54 units of rounding. Fitted to real operands, it is a little less at the usual depths.
  static constexpr double kLossPerStep = 0.52 * 0x1p-24;

  double first_ = 1;
  double slope_ = 0;
};

}  // namespace aegis
