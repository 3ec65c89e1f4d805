// The draw that a check in a CUDA graph makes on the device, anew on every replay.
#pragma once

#include "core/clock.h"

namespace aegis {

/// What one captured check has done so far.
struct ReplayCounts {
  int64_t drawn = 0;
  int64_t undrawn = 0;
  int64_t drawn_nanoseconds = 0;
  int64_t undrawn_nanoseconds = 0;
};

/// The host's side of a captured check, in pinned memory.
struct CheckCell {
  float rate = 0;
  float widening = 0;   ///< Zero switches the check off.
  ReplayCounts counts;  ///< A copy of the device's.
};

/// In device memory. The check's first kernel makes the draw, and all later ones read it here, so
/// they agree whatever the host changes meanwhile.
struct Draw {
  bool drawn = false;
  uint32_t bits = 0;
  float widening = 1;
  int64_t step = 0;

  uint64_t started = 0;
  ReplayCounts counts;
  CheckCell* cell = nullptr;

  /// For one thread, after work that the program would have done anyway.
  AEGIS_HD void restart_clock() { started = steady_nanoseconds(); }

  /// For one thread of the check's last kernel, drawn or not.
  AEGIS_HD void stop_clock() {
    const uint64_t now = steady_nanoseconds();
    const auto elapsed = static_cast<int64_t>(now > started ? now - started : 0);
    started = now;
    if (drawn) {
      cell->counts.drawn_nanoseconds = counts.drawn_nanoseconds += elapsed;
    } else {
      cell->counts.undrawn_nanoseconds = counts.undrawn_nanoseconds += elapsed;
    }
  }
};

/// A check outside a graph has no draw on the device: the host has already made it.
AEGIS_HD bool is_drawn(const Draw* draw) { return draw == nullptr || draw->drawn; }

}  // namespace aegis
