// One sensor's checks in CUDA graphs. The host sees a call once, at capture. After that it keeps
// the call's rate and tolerance current, and counts its replays.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "core/session.h"
#include "graphs/drills.h"

namespace aegis {

/// A call whose stream is being captured.
struct CapturedCall {
  Backend& backend;
  Stream stream;
  Site& site;
  double work;  ///< Floating-point operations.
};

class GraphChecks {
 public:
  GraphChecks(Session& session, SensorId sensor)
      : session_(session), sensor_(sensor), drills_(session) {}

  /// Whether the call gets a check. One that is not drawn still takes a few launches, so small
  /// calls share one. If it gets none, it is counted.
  bool admit(const CapturedCall& call);
  /// Counts the call as unchecked whenever the graph's previous check is replayed.
  void leave_out(const CapturedCall& call, const char* reason);
  /// Captures a draw, and then whatever `enqueue` adds, which must stop the draw's clock.
  void add(const CapturedCall& call, std::string route, int64_t blocks,
           const std::function<void(Draw*)>& enqueue);

  GraphDrills& drills() { return drills_; }
  /// Made on first use.
  GraphKernels& kernels(Backend& backend) { return *table(backend).kernels; }

  /// Counts the replays so far, and passes on rates and tolerances. Never calls the host.
  void tally();
  /// For the methods of `Sensor` with these names. After closing, graphs that live on check nothing
  /// and fire no drill.
  void idle();
  void flush(bool closing);

 private:
  struct LeftOut {
    int64_t calls = 0;
    double work = 0;
  };

  struct Check {
    Site* site = nullptr;
    double work = 0;
    int64_t blocks = 0;
    std::string route;  ///< Empty unless all of the check was captured.
    std::map<std::string_view, LeftOut> followers;
    ReplayCounts counted;
  };

  struct Table {
    std::unique_ptr<GraphKernels> kernels;
    std::deque<Check> checks;
    /// Of the latest capture: its last check, and the seconds that it may still spend on draws.
    uint64_t capture = 0;
    Check* last = nullptr;
    double credit = 0;
  };

  Table& table(Backend& backend);
  /// The same, once it is about the call's capture.
  Table& table(const CapturedCall& call);
  void tally(Check& check, CheckCell& cell);

  Session& session_;
  SensorId sensor_;
  GraphDrills drills_;
  std::mutex mutex_;
  bool closed_ = false;
  std::map<Backend*, Table> tables_;
};

}  // namespace aegis
