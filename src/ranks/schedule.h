// Who talks to whom, and when. It follows from ranks and steps alone, so no rank has to be asked.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "aegis/ranks.h"

namespace aegis {

inline constexpr int kMostNeighbours = 8;

/// The members that `rank` compares itself with: all the others of a small group, and otherwise
/// those 1, 2, 4 and 8 places away around a ring. If A is B's neighbour, then B is A's.
std::vector<int> neighbours(std::span<const int> members, int rank);

/// A rank's place in the tree that carries the gate and the order to stop.
struct Branch {
  static constexpr int kFanOut = 4;

  Branch(int rank, int world);
  [[nodiscard]] std::vector<int> relatives() const;

  std::optional<int> parent;
  std::vector<int> children;
};

class Schedule {
 public:
  /// After each of the first steps everything is compared, to learn what is equal to what.
  static constexpr int64_t kSurveys = 3;

  /// An empty budget compares everything after every step.
  explicit Schedule(std::optional<double> budget);

  [[nodiscard]] std::optional<Turn> turn(int64_t step) const;
  /// Steps from one turn to the next.
  [[nodiscard]] int64_t period() const { return period_; }
  /// Steps in which every parameter has its turn.
  [[nodiscard]] int64_t cycle() const { return period_ * turns_; }

 private:
  int64_t turns_ = 1;
  int64_t period_ = 1;
};

}  // namespace aegis
