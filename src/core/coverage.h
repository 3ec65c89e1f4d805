// What each sensor saw, what it checked, and why it left the rest.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "core/json.h"
#include "core/outbox.h"

namespace aegis {

std::string to_string(SensorId sensor);

class Coverage {
 public:
  /// `work` is in the sensor's own unit, such as floating-point operations. `blocks` is the number
  /// of separate comparisons. Both are for one of the `times`. Routes and reasons are fixed text.
  void checked(SensorId sensor, std::string_view route, double work, int64_t blocks,
               int64_t times = 1);
  void unchecked(SensorId sensor, std::string_view reason, double work, int64_t times = 1);

  /// An object with a member for each sensor that has seen anything.
  [[nodiscard]] Json to_json() const;

 private:
  using Counts = std::map<std::string, int64_t, std::less<>>;

  struct Row {
    int64_t seen = 0;
    int64_t checked = 0;
    int64_t blocks = 0;
    double work_seen = 0;
    double work_checked = 0;
    Counts routes;
    Counts reasons;

    void count(Counts& counts, std::string_view name, double work, int64_t times);
  };

  mutable std::mutex mutex_;
  std::array<Row, kSensors> rows_;
};

}  // namespace aegis
