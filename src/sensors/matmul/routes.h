// Chooses, for each kind of call on one device, the first route that gives the program's own bits.
#pragma once

#include <mutex>
#include <unordered_map>

#include "core/session.h"
#include "sensors/matmul/trial.h"

namespace aegis {

class Routes {
 public:
  static constexpr size_t kMostKinds = 4096;
  /// This many kinds are tried at first sight. Later ones must first repeat, and fit the budget,
  /// so that shapes which never do cost no trials; they are checked on the own route.
  static constexpr int kEagerKinds = 256;
  static constexpr int kRepeatsBeforeTrial = 4;

  struct Choice {
    Route route = Route::kOwn;
    Arithmetic arithmetic;
  };

  Routes(Session& session, Executor& executor) : session_(session), executor_(executor) {}

  /// May start a trial. Until it has passed, the choice is the own route.
  Choice choose(const Matmul& call, const Mode& mode);
  /// The same without a trial, for a call that is being captured.
  Choice recall(const Matmul& call, const Mode& mode, bool may_be_wide);
  /// Starts the trials that were too large to run in the middle of a step.
  void idle();
  /// Takes back a route that has failed.
  void revoke(const Matmul& call, uint64_t mode);

 private:
  enum class Stage : uint8_t { kWanted, kPutOff, kStarting, kRunning, kSettled };

  struct Kind {
    Matmul call;
    uint64_t mode = 0;
    Stage stage = Stage::kWanted;
    bool eager = false;
    int64_t sightings = 0;
    uint64_t last_use = 0;
    /// The route on trial, or the one that was admitted.
    Route route = Route::kOwn;
    std::optional<Precision> precision;
    std::optional<Trial> trial;
  };

  Kind& find(const Matmul& call, uint64_t mode);
  /// The first route from `from` on that is worth a trial.
  [[nodiscard]] Route candidate(const Matmul& call, Route from) const;
  /// Takes in the result of a trial that has finished.
  void poll(Kind& kind);
  /// Releases the lock meanwhile, since a trial calls the host.
  void start(Kind& kind, std::unique_lock<std::mutex>& lock);
  [[nodiscard]] Choice choice_for(const Kind& kind, const Mode& mode,
                                  bool may_be_wide = true) const;

  Session& session_;
  Executor& executor_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, Kind> kinds_;
  std::vector<uint64_t> put_off_;
  uint64_t uses_ = 0;
  int eager_left_ = kEagerKinds;
};

}  // namespace aegis
