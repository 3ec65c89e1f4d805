#include "ranks/watchdog.h"

namespace aegis {
namespace {

using std::chrono::seconds;

/// The time to reach an operation or a step, where the program is told.
constexpr seconds kTimeToNotice{5};
/// A program that knows may save its state first.
constexpr seconds kTimeToEnd{600};
/// A device that waits in a collective never finishes.
constexpr seconds kTimeForDevices{2};
constexpr seconds kTimeToClose{10};

/// False if it was called off.
bool sleep(const std::stop_token& stop, seconds time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace

void Watchdog::start() {
  if (end_process_) thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void Watchdog::watch(const std::stop_token& stop) {
  if (!sleep(stop, kTimeToNotice)) return;
  if (session_.stop_was_noticed() && !sleep(stop, kTimeToEnd)) return;
  const bool runs_hook =
      session_.journal().found_wrong_result() && !session_.options().on_finding.empty();
  const std::jthread last_resort([&](const std::stop_token& closed) {
    if (sleep(closed, kTimeToClose + seconds(runs_hook ? kHookSeconds : 0))) end_process_();
  });
  session_.devices().limit_waits(kTimeForDevices);
  session_.close();
  end_process_();
}

}  // namespace aegis
