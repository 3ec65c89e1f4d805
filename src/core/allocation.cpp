#include "core/allocation.h"

#include <algorithm>
#include <cmath>

namespace aegis {

void allocate(std::span<Bid> bids, double allowance) {
  double full_cost = 0;
  double least_merit = INFINITY;
  double most_merit = 0;
  for (Bid& bid : bids) {
    bid.rate = 1;
    full_cost += bid.full_cost;
    least_merit = std::min(least_merit, bid.merit);
    most_merit = std::max(most_merit, bid.merit);
  }
  if (full_cost <= allowance) return;

  const double even = allowance / full_cost;
  const auto cost_at = [&](double scale) {
    double cost = 0;
    for (Bid& bid : bids) {
      bid.rate = std::clamp(scale * bid.merit, even / 4, 1.0);
      cost += bid.rate * bid.full_cost;
    }
    return cost;
  };
  double low = even / most_merit;
  double high = even / least_merit;
  while (high > 1.01 * low) {
    const double middle = std::sqrt(low * high);
    (cost_at(middle) > allowance ? high : low) = middle;
  }
  cost_at(low);
}

}  // namespace aegis
