// Times a stretch of work on the calling thread and its stream, without waiting for the device.
#pragma once

#include <cstdint>

namespace aegis {

enum class Cost : uint8_t { kSensors, kHooks, kTrials, kVerification, kExchanges };

/// Runs from its making to its end.
class Meter {
 public:
  Meter() = default;
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter() {}
};

}  // namespace aegis
