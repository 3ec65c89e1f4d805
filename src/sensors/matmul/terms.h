// How one check is judged, for plain matmuls and for FP8 and grouped products alike.
#pragma once

#include "graphs/draw.h"
#include "sensors/matmul/arithmetic.h"

namespace aegis {

/// Every letter of the matmul sensor begins with these.
struct Terms {
  bool is_product = false;
  Arithmetic arithmetic;
  Tolerance tolerance;
  uint64_t mode = 0;
  uint32_t row_weights = 0;
  uint32_t col_weights = 0;
  uint32_t site = 0;
  float widening = 1;
  int64_t step = 0;

  /// Completes terms whose tolerance is not widened yet. In a CUDA graph, the device does that.
  AEGIS_HD void take(const Draw& draw) {
    tolerance.widen(draw.widening);
    row_weights = row_draw(draw.bits);
    col_weights = col_draw(draw.bits);
    widening = draw.widening;
    step = draw.step;
  }
};

}  // namespace aegis
