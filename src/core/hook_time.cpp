#include "aegis/hook_time.h"

#include <atomic>

#include "core/clock.h"

namespace aegis {
namespace {

std::atomic<uint64_t> total_nanoseconds = 0;

}  // namespace

HookTime::Owner HookTime::hand_to(Owner owner) {
  // Zero while the time is the program's.
  thread_local uint64_t since = 0;
  const Owner before = since == 0 ? Owner::kProgram : Owner::kHook;
  if (owner == before) return before;
  const uint64_t now = steady_nanoseconds();
  if (before == Owner::kHook) total_nanoseconds.fetch_add(now - since, std::memory_order_relaxed);
  since = owner == Owner::kHook ? now : 0;
  return before;
}

void HookTime::add(double seconds) {
  total_nanoseconds.fetch_add(static_cast<uint64_t>(seconds * 1e9), std::memory_order_relaxed);
}

double HookTime::total_seconds() { return static_cast<double>(total_nanoseconds.load()) * 1e-9; }

}  // namespace aegis
