// Measures what checking costs, and decides which operations are checked so that it meets the
// budget. Safe to call from any thread; only the program's own may start a meter.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "aegis/host.h"
#include "backend/devices.h"
#include "core/json.h"
#include "core/meter.h"

namespace aegis {

class Governor {
 public:
  Governor(std::optional<double> budget, Devices& devices, Host& host);
  Governor(const Governor&) = delete;
  Governor& operator=(const Governor&) = delete;
  ~Governor();

  /// Empty if this visit to the site goes unchecked, and otherwise random bits for the check. The
  /// draw depends on the site, the step and the visit, and never on the rank. `work` is the
  /// operation's size in the sensor's own unit, or 0 if that is not known yet.
  std::optional<uint64_t> admit(const Site& site, int64_t step, double work);
  /// Whether `admit` refuses everything in this step.
  [[nodiscard]] bool resting() const { return resting_.load(std::memory_order_relaxed); }

  /// Call at each hooked operation on a GPU, sampled or not. It learns whether the GPU waits for
  /// the host, since only then do the hooks cost anything.
  void watch_queue(Device device);

  /// The share of visits that `admit` now lets through, for draws that a device makes by itself.
  [[nodiscard]] double rate(const Site& site);
  /// Counts such draws, and the time that their checks took.
  void count(const Site& site, double work_seen, double work_checked, double seconds);

  /// Times a part of an admitted check: work that the program would not have done. `work` is in
  /// any unit to which its time is proportional.
  [[nodiscard]] Meter time_check(const Site& site, double work) {
    return time_span(Span::kExtra, site, work, 0);
  }
  /// `form` tells apart operations of equal work that differ in speed. A baseline's meter is empty
  /// unless one is wanted.
  [[nodiscard]] Meter time_span(Span span, const Site& site, double work, uint64_t form);
  /// Whether the program's kernel should run before this replacement, only to be timed.
  [[nodiscard]] bool demands_baseline(const Site& site, double work, uint64_t form);

  /// Times work of ours that is no check. With a site, that site's rate pays for it.
  [[nodiscard]] Meter time(Cost cost, Device device, const Site* site = nullptr);
  /// The same, for a thread that has timed itself.
  void charge(Cost cost, double seconds, const Site* site = nullptr);
  /// Whether a trial, or the replay of a weak flag, may start now.
  [[nodiscard]] bool affords(Cost cost);

  /// The clock runs from the first of these calls to the last. `tick` is for a background thread.
  void tick();
  void begin_step(int64_t step);

  /// Seconds: those of the program, and each cost.
  [[nodiscard]] Json to_json() const;

 private:
  friend class Meter;
  struct State;

  Meter start(Reading reading);
  void finish(const Reading& reading);

  Devices& devices_;
  Host& host_;
  std::unique_ptr<State> state_;
  std::atomic<bool> resting_ = false;
};

}  // namespace aegis
