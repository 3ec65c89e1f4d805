#include "sensors/outlier/sensor.h"

#include "core/text.h"

namespace aegis {

OutlierSensor::OutlierSensor(Session& session, Exchange& exchange)
    : PeerSensor(session, exchange, Message::Kind::kResiduals),
      schedule_(session.options().budget) {}

ResidualPeak* OutlierSensor::peak_for(Session& session, const Site& site, Backend& backend) {
  auto* self = static_cast<OutlierSensor*>(session.sensor(SensorId::kOutlier));
  if (self == nullptr || !self->exchange_.joined()) return nullptr;
  const std::scoped_lock lock(self->peaks_mutex_);
  if (self->peaks_.size() == kMostEntries && !self->peaks_.contains(&site)) return nullptr;
  return &*self->peaks_.try_emplace(&site, backend).first->second;
}

void OutlierSensor::idle() {
  Round<Residual> round;
  round.step = session_.step() - 1;
  if (!exchange_.joined() || !schedule_.turn(round.step)) return;
  for (const int peer : exchange_.neighbours_in(group_)) round.theirs[peer] = std::nullopt;
  const std::scoped_lock lock(peaks_mutex_);
  if (round.step <= last_turn_ || unsent_.size() == kMostRounds) return;
  last_turn_ = round.step;
  for (auto& [site, peak] : peaks_) {
    const float value = std::atomic_ref(peak->value).exchange(ResidualPeak::kNone);
    // A program that writes an operand while it is in use makes residuals of any size.
    if (value >= 0 && !site->raced) round.mine.push_back({site->seed, value, site->id});
  }
  unsent_.push_back(std::move(round));
}

std::optional<Round<Residual>> OutlierSensor::next_round() {
  std::unique_lock lock(peaks_mutex_);
  if (unsent_.empty()) return std::nullopt;
  Round<Residual> round = std::move(unsent_.front());
  unsent_.pop_front();
  lock.unlock();
  std::ranges::sort(round.mine, {}, &Residual::key);
  return round;
}

void OutlierSensor::flush(bool closing) {
  if (closing) settle_rounds(closing);
}

void OutlierSensor::judge(const Round<Residual>& round) {
  const OutlierRule::Result result = rule_.observe(round);
  for (int64_t site = 0; site < std::ssize(round.mine); ++site) {
    site < result.compared
        ? session_.coverage().checked(SensorId::kOutlier, "peers' P90", 1, 1)
        : session_.coverage().unchecked(SensorId::kOutlier, "no peer checked the site", 1);
  }
  for (const Outlier& outlier : result.outliers) report(outlier);
}

void OutlierSensor::report(const Outlier& outlier) {
  const Site& matmul = session_.sites().at(outlier.site);
  if (matmul.raced) return;
  SiteKey key = matmul.key;
  key.sensor = SensorId::kOutlier;
  Case found;
  found.site = &session_.sites().find(key);
  found.op = "matmul";
  found.step = std::max<int64_t>(outlier.step - schedule_.period() + 1, 0);
  found.cause = concat("This rank's checksum residual was ", outlier.residual,
                       " times the tolerance, where the 90th percentile of ", outlier.peers,
                       " other ranks was ", outlier.peers_p90, ". It has stood out in ",
                       OutlierRule::kRoundsInARow, " comparisons in a row.");
  found.details = {{"residual_over_tolerance", outlier.residual}, {"peers_p90", outlier.peers_p90}};
  session_.settle(std::move(found));
}

}  // namespace aegis
