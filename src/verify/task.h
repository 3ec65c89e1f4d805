// A task is one flag on its way to a verdict. Sensors define them; the verifier schedules them.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "aegis/finding.h"
#include "core/sites.h"
#include "evidence/bundle.h"

namespace aegis {

/// A finding before the process adds who and when.
struct Case {
  Verdict verdict = Verdict::kSuspect;
  const Site* site = nullptr;
  std::string op;
  int64_t step = 0;
  /// What was seen, in whole sentences for the person on call.
  std::string cause;
  /// Members that are particular to the sensor, added to the finding.
  Json details = Json::object();
  /// Its tensors may point into the task and its evidence.
  std::optional<Bundle> bundle;
};

/// The flag was round-off.
struct Dismissed {};
/// The flag was weak, and could not be looked into. It is counted.
struct Unsettled {};

using Outcome = std::variant<Dismissed, Unsettled, Case>;

class Task {
 public:
  enum class Replay : uint8_t {
    kStarted,
    kLater,  ///< The program's settings or stream do not allow it just now.
    kImpossible,
  };

  /// From this urgency up, a task is replayed whatever it costs.
  static constexpr double kUrgent = 4;

  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  [[nodiscard]] virtual int64_t step() const = 0;
  [[nodiscard]] virtual const Site& site() const = 0;

  /// Works on the CPU alone, and never calls the host. Empty asks for a replay.
  virtual std::optional<Outcome> examine() = 0;

  /// After `examine`: the signal over its tolerance. The highest is replayed first.
  [[nodiscard]] virtual double urgency() const = 0;
  /// Enqueues the replay, on one of the program's threads. Throwing means `kImpossible`.
  virtual Replay start_replay() = 0;
  [[nodiscard]] virtual bool replay_done() const = 0;

  /// Never calls the host.
  virtual Outcome conclude(bool replayed) = 0;
};

}  // namespace aegis
