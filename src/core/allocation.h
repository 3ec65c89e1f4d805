// Shares an allowance among sites.
#pragma once

#include <span>

namespace aegis {

struct Bid {
  /// The share of time that checking every visit would take.
  double full_cost = 0;
  /// Rates are in proportion to this, where neither limit holds.
  double merit = 1;
  double rate = 0;
};

/// Sets the rates so that together they cost `allowance`, or are all 1. None is below a quarter of
/// the one rate that all could be given.
void allocate(std::span<Bid> bids, double allowance);

}  // namespace aegis
