#include "aegis/hook_time.h"

#include <atomic>
#include <utility>

#include "core/cpu_clock.h"
#include "core/portable.h"

namespace aegis {
namespace {

/// A wall clock would count the waits of a pre-empted thread. The thread's own clock takes a system
/// call, so only one stretch in this many is timed.
constexpr uint64_t kStretchesPerTiming = 16;

std::atomic<uint64_t> total_nanoseconds = 0;

struct Stretch {
  HookTime::Owner owner = HookTime::Owner::kProgram;
  /// Zero if it is not timed.
  uint64_t since = 0;
  uint64_t count = 0;
};

}  // namespace

HookTime::Owner HookTime::hand_to(Owner owner) {
  thread_local Stretch stretch;
  const Owner before = std::exchange(stretch.owner, owner);
  if (owner == before) return before;
  if (owner == Owner::kHook) {
    if (hash_of(stretch.count++) % kStretchesPerTiming == 0) stretch.since = thread_nanoseconds();
  } else if (const uint64_t since = std::exchange(stretch.since, 0); since != 0) {
    total_nanoseconds.fetch_add((thread_nanoseconds() - since) * kStretchesPerTiming,
                                std::memory_order_relaxed);
  }
  return before;
}

void HookTime::add(double seconds) {
  total_nanoseconds.fetch_add(static_cast<uint64_t>(seconds * 1e9), std::memory_order_relaxed);
}

double HookTime::total_seconds() { return static_cast<double>(total_nanoseconds.load()) * 1e-9; }

}  // namespace aegis
