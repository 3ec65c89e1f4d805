// Aims the drills at `scores` and `attention` into the fused kernels.
#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "inject/injector.h"
#include "sensors/scores/lane.h"

namespace aegis::scores {

/// A pass is `kForward` or `kBackward`. Aiming waits for the stream.
class Drills {
 public:
  Drills(Injector& injector, std::string_view drill);

  /// Call before the pass.
  std::optional<Strike> at_scores(const Lane& lane, const Problem& problem, Pass pass,
                                  int64_t step);
  /// Call after a clean run of the pass, whose results give the fault its size.
  std::optional<Strike> at_results(const Lane& lane, const Problem& problem, Pass pass,
                                   int64_t step);

  /// What an `always` drill has left in such calls, for a replay that starts at this head of the
  /// group.
  [[nodiscard]] Strike stuck(const Problem& problem, Pass pass, const Group& group,
                             int64_t head) const;

 private:
  static constexpr size_t kMostPlaced = 1 << 12;

  struct Placed {
    uint64_t kind = 0;
    Strike strike;
  };

  /// Moves a fault from the piece that starts at `origin` to the whole.
  Strike place(const Problem& problem, Pass pass, Placed placed, Position origin,
               const Matrices& whole);

  Injector& injector_;
  uint64_t seed_;
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, Placed> placed_;
};

}  // namespace aegis::scores
