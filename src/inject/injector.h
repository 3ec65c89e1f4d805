// Decides when and where a drill fires. Only code that computes results may ask it: nothing that
// judges them learns from here where the fault is.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "aegis/options.h"
#include "backend/backend.h"
#include "inject/drill.h"

namespace aegis {

/// One chance to fire.
struct Shot {
  uint64_t draw = 0;
};

/// The result that a shot is aimed at, on its device.
struct Target {
  /// Without the fault.
  Matrices clean;
  /// What the result's memory held before. Absent counts as zeros.
  Matrices previous;
  /// The type in which the fault changes the value: fp32 for an accumulator.
  DType dtype = DType::kFloat32;
  /// Operations of one kind share the fault of an `always` drill.
  uint64_t kind = 0;
  Fault::Stage stage = Fault::Stage::kStore;
};

class Injector {
 public:
  explicit Injector(const Options& options);

  /// Whether this process has a drill, and whether it has one at that site.
  [[nodiscard]] bool active() const { return drill_.has_value(); }
  [[nodiscard]] bool aims_at(std::string_view site) const { return drill_ && drill_->site == site; }
  [[nodiscard]] int64_t fired() const { return fired_; }

  /// Call once for each operation at the drill's site that could be spoilt.
  std::optional<Shot> due(std::string_view part, int64_t step);

  /// Draws a place where the fault changes the value, and counts it as fired. Empty if there is
  /// none. Waits for the stream.
  std::optional<Fault> aim(Shot shot, const Target& target, Backend& backend, Stream stream);

  /// The fault that an `always` drill has left in operations of this kind, for their replays. Its
  /// `previous` has a shape and no data.
  [[nodiscard]] std::optional<Fault> stuck(uint64_t kind) const;

  /// The drill, for a CUDA graph to fire by itself at this part; null if it is not for that part.
  /// From then on, a drill that fires once is left to graphs.
  const Drill* hand_over(std::string_view part);
  /// Counts what a graph has fired at operations of this kind.
  void count_fired(uint64_t kind, const Fault& fault, int64_t times);

  void end_step();

 private:
  static constexpr size_t kMostStuck = 1 << 16;

  std::optional<Drill> drill_;
  std::atomic<int64_t> fired_ = 0;

  mutable std::mutex mutex_;
  bool handed_over_ = false;
  int64_t operations_ = 0;
  /// The fewest in any step so far that had some, so that a drawn operation is likely to exist.
  int64_t operations_per_step_ = 0;
  std::unordered_map<uint64_t, Fault> stuck_;
};

}  // namespace aegis
