// When a rank's residual at a site is far enough above its peers' to be worth a warning.
#pragma once

#include <unordered_map>

#include "ranks/round.h"

namespace aegis {

/// One site's `ResidualPeak` between two turns.
struct Residual {
  uint64_t key = 0;
  float value = 0;
  uint32_t site = 0;  ///< Has a meaning only on the rank that sent it.
};

struct Outlier {
  uint32_t site = 0;
  /// Of the first round of the streak.
  int64_t step = 0;
  double residual = 0;
  double peers_p90 = 0;
  int peers = 0;
};

class OutlierRule {
 public:
  static constexpr double kTimesPeers = 100;
  /// Peers whose data is zero, or exact, have no residual at all, so the residual must also be more
  /// than any tolerance ever takes for round-off.
  static constexpr double kLeastResidual = 16;
  /// One odd batch is not enough, and one wrong result is the verifier's business.
  static constexpr int kRoundsInARow = 3;

  struct Result {
    std::vector<Outlier> outliers;
    /// Sites that a peer had measured too.
    int64_t compared = 0;
  };

  Result observe(const Round<Residual>& round);

 private:
  struct Streak {
    int64_t first_step = 0;
    int64_t rounds = 0;
  };

  std::unordered_map<uint64_t, Streak> streaks_;
};

}  // namespace aegis
