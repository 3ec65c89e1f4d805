// Times a stretch of work on the calling thread and its stream, without waiting for the device.
#pragma once

#include <utility>

#include "aegis/hook_time.h"
#include "core/budget.h"
#include "core/durations.h"
#include "core/stamps.h"

namespace aegis {

class Governor;

/// What a meter measures, and whom it is charged to.
struct Reading {
  Cost cost = Cost::kChecks;
  const Site* site = nullptr;
  Device device;
  /// Only for checks: the kind of work whose price this reading teaches.
  uint64_t kind = 0;
  Span span = Span::kExtra;
  double work = 1;

  uint64_t host_start = 0;  ///< Zero if it is not timed.
  Stamps::Slot* slot = nullptr;
  Stream stream = nullptr;
};

/// Runs from its making to its end, on one thread. Meanwhile no time is counted as a hook's.
class Meter {
 public:
  Meter() = default;
  Meter(Governor& governor, const Reading& reading)
      : governor_(&governor),
        reading_(reading),
        before_(HookTime::hand_to(HookTime::Owner::kProgram)) {}
  Meter(Meter&& other) noexcept { *this = std::move(other); }
  Meter& operator=(Meter&& other) noexcept {
    stop();
    governor_ = std::exchange(other.governor_, nullptr);
    reading_ = other.reading_;
    before_ = other.before_;
    return *this;
  }
  ~Meter() { stop(); }

  explicit operator bool() const { return governor_ != nullptr; }
  void stop() noexcept;

 private:
  Governor* governor_ = nullptr;
  Reading reading_;
  HookTime::Owner before_ = HookTime::Owner::kProgram;
};

}  // namespace aegis
