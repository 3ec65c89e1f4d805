#include "core/governor.h"

namespace aegis {
namespace {

/// The share of step time that checking everything is taken to cost.
constexpr double kFullCost = 0.04;

}  // namespace

Governor::Governor(std::optional<double> budget) : rate_(budget ? *budget / kFullCost : 1) {}

double Governor::rate(const Site&, double) { return rate_; }
Meter Governor::time_check(const Site&, double) { return {}; }
Meter Governor::time(Cost, Device) { return {}; }
void Governor::charge(Cost, double) {}

std::optional<uint64_t> Governor::admit(const Site& site, int64_t step, double) {
  const std::scoped_lock lock(mutex_);
  if (site.id >= visits_.size()) visits_.resize(site.id + 1);
  Visits& visits = visits_[site.id];
  if (visits.step != step) visits = {step, 0};
  const uint64_t draw = hash_of(site.seed, step, visits.count++);
  if (uniform(draw) >= rate_) return std::nullopt;
  return mix(draw);
}

}  // namespace aegis
