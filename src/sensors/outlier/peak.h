// What a matmul's judge leaves for the outlier sensor.
#pragma once

#include "core/numeric.h"

namespace aegis {

/// A site's largest residual since the host last took it, in units of the tolerance before any
/// widening. It lies in `Backend::shared_memory()`.
struct ResidualPeak {
  static constexpr float kNone = -1;

  float value = kNone;

  /// One thread per job calls this. A race with another job or with the host loses one sample. An
  /// overflow has an infinite score and says nothing about round-off, so it is left out.
  AEGIS_HD void raise(double worst_score, float widening) {
    const auto residual = static_cast<float>(worst_score * widening);
    volatile float& peak = value;
    if (is_finite(residual) && residual > peak) peak = residual;
  }
};

}  // namespace aegis
