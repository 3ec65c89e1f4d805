// The services that sensors share. `Guard` is its public face.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "aegis/guard.h"
#include "backend/readback.h"
#include "core/coverage.h"
#include "core/governor.h"
#include "core/sensor.h"
#include "evidence/journal.h"
#include "inject/injector.h"
#include "verify/verifier.h"

namespace aegis {

/// The other processes of the job, as a session sees them.
class Peers {
 public:
  Peers() = default;
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  virtual ~Peers() = default;

  /// This process has a wrong result that ends the job.
  virtual void announce_stop() = 0;
  /// Everything is settled, and the session has closed.
  virtual void leave() = 0;
};

class Session {
 public:
  Session(Options options, std::shared_ptr<Host> host);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  [[nodiscard]] const Options& options() const { return options_; }
  Host& host() { return *host_; }
  Warnings& warnings() { return warnings_; }
  Sites& sites() { return sites_; }
  Coverage& coverage() { return coverage_; }
  Governor& governor() { return governor_; }
  Injector& injector() { return injector_; }
  Devices& devices() { return devices_; }
  [[nodiscard]] const Journal& journal() const { return journal_; }

  /// Throws if the session already has that sensor.
  void attach(SensorId id, std::unique_ptr<Sensor> sensor);
  /// Null if the session has no such sensor.
  Sensor* sensor(SensorId id) { return sensors_[static_cast<int>(id)]; }
  /// Call before the first operation.
  void attach(std::unique_ptr<Peers> peers) { peers_ = std::move(peers); }

  /// A sensor calls this before each operation, and leaves it alone if the session is closed.
  [[nodiscard]] bool enter(Pass pass);

  /// Whether an operation that starts now needs only to be counted. Never calls the program back.
  [[nodiscard]] bool rests(Device device);

  /// The program's settings on this thread, together with the back end's.
  Mode mode(Backend& backend);

  /// Counts or records an outcome. A sensor may reach one without a task.
  void settle(Outcome outcome);

  /// Says that another process of the job has a wrong result that ends the job.
  void stop_for_peer() { stopped_by_peer_ = true; }
  /// For the program, which is taken to obey.
  [[nodiscard]] bool must_stop();
  [[nodiscard]] bool stop_was_noticed() const { return stop_noticed_; }

  /// Whether something other than the calling thread may write an operation's operands.
  [[nodiscard]] bool writes_may_race() const { return writes_may_race_; }
  void expect_concurrent_writes() { writes_may_race_ = true; }

  [[nodiscard]] int64_t step() const { return step_; }
  void end_step();
  void bubble();
  void verify();
  void close();

  [[nodiscard]] std::string report() const;

 private:
  /// Learns, without waiting, that the devices have finished a step.
  struct StepMarker {
    int64_t step = 0;
    std::vector<Readback<bool>> devices;
  };

  /// Runs work of our own, whose failure must not reach the program.
  template <typename Work>
  void shielded(const char* topic, Work work);
  template <typename Visit>
  void for_each_sensor(Visit visit);

  [[nodiscard]] bool stop_is_due() const;
  void note_thread();
  void start_replays(Verifier::Moment moment);
  void idle();
  void settle_all(bool closing);
  void place_marker(int64_t step);
  std::optional<int64_t> take_passed_marker();
  void note_settled(int64_t step);
  void watch(const std::stop_token& stop);
  [[nodiscard]] Json state() const;

  const Options options_;
  std::shared_ptr<Host> host_;
  Warnings warnings_;
  Journal journal_;
  Sites sites_;
  Coverage coverage_;
  Injector injector_;
  Devices devices_;
  Governor governor_;
  std::array<std::unique_ptr<Sensor>, kSensors> sensor_owners_;
  std::array<std::atomic<Sensor*>, kSensors> sensors_{};
  Verifier verifier_;

  std::atomic<int64_t> step_ = 0;
  std::atomic<bool> closed_ = false;
  /// Closed, and everything is settled.
  std::atomic<bool> finished_ = false;
  std::atomic<bool> used_ = false;
  std::atomic<std::thread::id> first_thread_;
  std::atomic<bool> writes_may_race_ = false;
  std::atomic<bool> stopped_by_peer_ = false;
  std::atomic<bool> stop_noticed_ = false;
  /// Its thread uses the sensors, so it comes after them.
  std::unique_ptr<Peers> peers_;

  std::mutex marker_mutex_;
  std::optional<StepMarker> marker_;
  std::atomic<bool> marker_wanted_ = true;

  std::mutex watcher_mutex_;
  std::jthread watcher_;
};

}  // namespace aegis
