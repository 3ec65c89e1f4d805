// Decides which operations are checked, so that all that checking costs meets the budget.
#pragma once

#include <optional>
#include <vector>

#include "core/meter.h"
#include "core/sites.h"

namespace aegis {

class Governor {
 public:
  explicit Governor(std::optional<double> budget);

  /// Empty if this visit to the site goes unchecked, and otherwise random bits for the check. The
  /// draw depends on the site, the step and the visit, and never on the rank. `work` is the
  /// operation's size in the sensor's own unit, or 0 if that is not known yet.
  std::optional<uint64_t> admit(const Site& site, int64_t step, double work);

  /// The share of visits that `admit` now lets through, for draws that a device makes by itself.
  [[nodiscard]] double rate(const Site& site, double work);

  /// Times a part of an admitted check: work that the program would not have done.
  [[nodiscard]] Meter time_check(const Site& site, double work);
  /// Times work of ours that no sampling rate changes.
  [[nodiscard]] Meter time(Cost cost, Device device);
  /// The same, for a thread of the program that has timed itself.
  void charge(Cost cost, double seconds);

 private:
  struct Visits {
    int64_t step = -1;
    int64_t count = 0;
  };

  double rate_;
  std::mutex mutex_;
  std::vector<Visits> visits_;
};

}  // namespace aegis
