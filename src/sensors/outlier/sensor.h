// The outlier sensor: compares each matmul site's largest residual with that of other ranks.
#pragma once

#include "ranks/peer_sensor.h"
#include "sensors/outlier/peak.h"
#include "sensors/outlier/rule.h"

namespace aegis {

class OutlierSensor final : public PeerSensor<Residual> {
 public:
  OutlierSensor(Session& session, Exchange& exchange);

  /// Where the site's checks leave their residuals. Null if there is no rank to compare them with.
  static ResidualPeak* peak_for(Session& session, const Site& site, Backend& backend);

  void set_group(GroupId group) { group_ = group; }

  void idle() override;
  void flush(bool closing) override;

 private:
  std::optional<Round<Residual>> next_round() override;
  void judge(const Round<Residual>& round) override;
  void report(const Outlier& outlier);

  Schedule schedule_;
  std::atomic<GroupId> group_ = 0;
  OutlierRule rule_;

  std::mutex peaks_mutex_;
  std::unordered_map<const Site*, Readback<ResidualPeak>> peaks_;
  int64_t last_turn_ = -1;
  std::deque<Round<Residual>> unsent_;
};

}  // namespace aegis
