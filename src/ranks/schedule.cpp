#include "ranks/schedule.h"

#include <algorithm>
#include <cmath>

namespace aegis {
namespace {

/// Fingerprints read a weight and its gradient, which is a quarter of the memory traffic of Adam's
/// update. So even a step that is nothing but its optimizer stays within the budget.
constexpr double kWorstShare = 0.25;
constexpr double kLongestCycle = 1 << 16;
/// Few and large turns keep most steps free of any work.
constexpr int64_t kMostTurns = 8;

}  // namespace

std::vector<int> neighbours(std::span<const int> members, int rank) {
  const int64_t size = std::ssize(members);
  const int64_t place = std::ranges::find(members, rank) - members.begin();
  if (place == size) return {};
  std::vector<int> found;
  for (int turn = 0; turn < kMostNeighbours / 2; ++turn) {
    const int64_t distance = (size <= kMostNeighbours + 1 ? turn + 1 : 1 << turn) % size;
    found.push_back(members[(place + distance) % size]);
    found.push_back(members[(place + size - distance) % size]);
  }
  std::ranges::sort(found);
  found.erase(std::unique(found.begin(), found.end()), found.end());
  std::erase(found, rank);
  return found;
}

Branch::Branch(int rank, int world) {
  if (rank > 0) parent = (rank - 1) / kFanOut;
  const int64_t first = int64_t{rank} * kFanOut + 1;
  for (int64_t child = first; child < first + kFanOut && child < world; ++child)
    children.push_back(static_cast<int>(child));
}

std::vector<int> Branch::relatives() const {
  std::vector<int> all = children;
  if (parent) all.push_back(*parent);
  return all;
}

Schedule::Schedule(std::optional<double> budget) {
  if (!budget) return;
  const auto cycle =
      static_cast<int64_t>(std::clamp(std::ceil(kWorstShare / *budget), 1.0, kLongestCycle));
  turns_ = std::min(cycle, kMostTurns);
  period_ = (cycle + turns_ - 1) / turns_;
}

std::optional<Turn> Schedule::turn(int64_t step) const {
  if (step < kSurveys) return Turn{};
  if (step % period_ != 0) return std::nullopt;
  return Turn{step / period_ % turns_, turns_};
}

}  // namespace aegis
