// Ends a process that must stop and does not, as when it waits for a rank that has gone.
#pragma once

#include <functional>

#include "core/session.h"

namespace aegis {

class Watchdog {
 public:
  /// Destroying it calls it off.
  Watchdog(Session& session, std::function<void()> end_process)
      : session_(session), end_process_(std::move(end_process)) {}

  /// For one thread, once.
  void start();

 private:
  void watch(const std::stop_token& stop);

  Session& session_;
  std::function<void()> end_process_;
  std::jthread thread_;
};

}  // namespace aegis
