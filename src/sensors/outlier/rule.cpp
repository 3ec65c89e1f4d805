#include "sensors/outlier/rule.h"

namespace aegis {
namespace {

/// By the nearest rank, which never lies below an interpolation.
double p90(std::vector<float> values) {
  std::ranges::sort(values);
  return values[(9 * values.size() + 9) / 10 - 1];
}

}  // namespace

OutlierRule::Result OutlierRule::observe(const Round<Residual>& round) {
  Result result;
  for (const Residual& mine : round.mine) {
    std::vector<float> others;
    for (const auto& [peer, report] : round.theirs) {
      const Residual* theirs = round.find(peer, mine.key);
      if (theirs != nullptr && theirs->value >= 0) others.push_back(theirs->value);
    }
    if (others.empty()) continue;
    ++result.compared;
    const double baseline = p90(others);
    if (mine.value <= std::max(kTimesPeers * baseline, kLeastResidual)) {
      streaks_.erase(mine.key);
      continue;
    }
    Streak& streak = streaks_.try_emplace(mine.key, Streak{round.step}).first->second;
    if (++streak.rounds == kRoundsInARow) {
      result.outliers.push_back(
          {mine.site, streak.first_step, mine.value, baseline, static_cast<int>(others.size())});
    }
  }
  return result;
}

}  // namespace aegis
