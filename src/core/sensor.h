#pragma once

#include <memory>

#include "backend/backend.h"
#include "verify/mailbox.h"
#include "verify/task.h"

namespace aegis {

/// The session's view of a sensor. Each sensor has an interface of its own toward the program.
class Sensor {
 public:
  Sensor() = default;
  Sensor(const Sensor&) = delete;
  Sensor& operator=(const Sensor&) = delete;
  virtual ~Sensor() = default;

  /// Turns one of this sensor's letters into a task. Never calls the host.
  virtual std::unique_ptr<Task> open(const Delivery& delivery, Backend& backend) = 0;

  /// Called on a thread of the program between steps, when little memory is in use.
  virtual void idle() {}
  /// Called on the verifier's thread, many times a second. Never calls the host.
  virtual void watch() {}
  /// Called by `Guard::verify` before the devices are awaited, and with `closing` at the end.
  virtual void flush(bool /*closing*/) {}
};

}  // namespace aegis
