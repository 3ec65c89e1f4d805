#include "core/budget.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/allocation.h"

namespace aegis {
namespace {

/// Until something is measured, checking everything is taken to cost this share of the time.
constexpr double kAssumedFullCost = 0.04;
/// Rates are planned anew at the first end of a step after this many seconds.
constexpr double kShortestWindow = 0.25;
/// A step that takes this many seconds, and four times as long as the last, is taken for a program
/// without steps, or for a phase without them such as an evaluation.
constexpr double kLongStep = 2;
/// How much of a sum is kept from one window to the next.
constexpr double kKeep = 0.6;
constexpr double kKeepOfPrice = 0.8;
/// And through a window that adds nothing to it, so that rare steps soon outweigh the first ones.
constexpr double kKeepWithoutNews = 0.9;
/// Fading ends here, long before the ratio would lose its digits.
constexpr double kFadedSeconds = 1e-6;

/// Debt and credit are worked off over this many seconds, or windows if those are longer.
constexpr double kHorizonSeconds = 30;
constexpr double kHorizonWindows = 20;
/// Whatever the debt or credit, the plan aims at this much of the budget.
constexpr double kLeastAim = 0.5;
constexpr double kMostAim = 1.1;
/// Costs that no rate changes are wasted without checks. So even if they take the whole budget,
/// checks get this much of what they take, up to this much of the budget.
constexpr double kChecksPerFixedCost = 0.25;
constexpr double kMostOverBudget = 0.5;
/// Finding sites may take this much of what those costs leave.
constexpr double kMostForFindingSites = 0.3;
constexpr double kLeastWakingShare = 1.0 / 16;
/// Until a step has rested, its hooks are taken to cost this much of a waking step's.
constexpr double kAssumedRestingCost = 0.4;

/// Trials, and replays of weak flags, may each take this much of the budget in the long run, and
/// run this many seconds ahead of it.
constexpr double kMostForOptionalWork = 0.25;
constexpr double kOptionalBurst = 1;

/// Keeps a site whose checks seem to be free from having an infinite merit.
constexpr double kLeastRelativePrice = 0.01;

}  // namespace

Budget::Budget(std::optional<double> share) : share_(share) {
  first_rates_.fill(std::min(share.value_or(1) / kAssumedFullCost, 1.0));
}

Budget::Account& Budget::account_of(const Site& site) {
  if (site.id >= accounts_.size()) accounts_.resize(site.id + 1);
  accounts_[site.id].sensor = site.key.sensor;
  return accounts_[site.id];
}

double Budget::waking_rate(const Site& site) const {
  const bool planned = site.id < accounts_.size() && accounts_[site.id].rate >= 0;
  return planned ? accounts_[site.id].rate : first_rates_[static_cast<int>(site.key.sensor)];
}

double Budget::rate(const Site& site) const { return waking_share_ * waking_rate(site); }

std::optional<uint64_t> Budget::admit(const Site& site, int64_t step, double work) {
  if (resting_) return std::nullopt;
  Account& account = account_of(site);
  if (std::exchange(account.step, step) != step) account.visits = 0;
  // One draw against each rank's own rate: where rates differ a little, so do the choices.
  const uint64_t draw = hash_of(site.seed, step, account.visits++);
  const bool drawn = uniform(draw) < waking_rate(site);
  count(site, work, drawn ? work : 0);
  return drawn ? std::optional(mix(draw)) : std::nullopt;
}

void Budget::count(const Site& site, double work_seen, double work_checked) {
  Account& account = account_of(site);
  if (!resting_) account.seen += work_seen;
  account.unpriced.below += work_checked;
}

void Budget::charge(Cost cost, double seconds, const Site* site) {
  spent_[static_cast<int>(cost)] += seconds;
  debts_[static_cast<int>(cost)] += seconds;
  balance_ -= seconds;
  if (site != nullptr) {
    account_of(*site).unpriced.above += seconds;
  } else if (cost == Cost::kHooks) {
    new_hooks_[resting_ ? 1 : 0].above += seconds;
  } else if (cost == Cost::kExchanges) {
    new_exchanges_ += seconds;
  }
}

bool Budget::affords(Cost cost) const {
  return !share_ || debts_[static_cast<int>(cost)] < kOptionalBurst;
}

void Budget::pass(double seconds) {
  elapsed_ += seconds;
  if (!share_) return;
  balance_ += *share_ * seconds;
  for (double& debt : debts_) debt = std::max(debt - kMostForOptionalWork * *share_ * seconds, 0.0);
  new_hooks_[resting_ ? 1 : 0].below += seconds;
  in_step_ += seconds;
  if (in_step_ < std::max(kLongStep, 4 * last_step_)) return;
  // A long phase is planned for as it goes, with stretches of time in the place of steps.
  const double window = new_hooks_[0].below + new_hooks_[1].below;
  if (window < kLongStep / 2) return;
  plan();
  resting_ = uniform(hash_of(std::llround(elapsed_))) >= waking_share_;
}

void Budget::begin_step(int64_t step) {
  if (!share_) return;
  last_step_ = std::exchange(in_step_, 0);
  if (new_hooks_[0].below + new_hooks_[1].below >= kShortestWindow) plan();
  // Multiples of the golden ratio leave no long gap between waking steps, and have no period.
  resting_ = uniform(static_cast<uint64_t>(step) * 0x9E3779B97F4A7C15ULL) >= waking_share_;
}

void Budget::plan() {
  close_window();
  const double allowance = plan_steps();
  plan_sites(allowance / waking_share_);
}

void Budget::close_window() {
  const double waking = new_hooks_[0].below;
  const double window = waking + new_hooks_[1].below;
  window_.add({window, 1}, kKeep);
  exchanges_.add({std::exchange(new_exchanges_, 0), window}, kKeep);
  for (int resting = 0; resting < 2; ++resting) {
    const Ratio news = std::exchange(new_hooks_[resting], {});
    if (news.below > 0 || hooks_[resting].below > kFadedSeconds)
      hooks_[resting].add(news, news.below > 0 ? kKeep : kKeepWithoutNews);
  }
  for (Account& account : accounts_) {
    if (waking > 0) account.demand.add({std::exchange(account.seen, 0), waking}, kKeep);
    // A device's timings arrive later than its checks are counted.
    if (account.unpriced.above > 0 && (account.unpriced.below > 0 || account.price.below > 0)) {
      const Ratio terms = std::exchange(account.unpriced, {});
      account.price.add(terms, terms.below > 0 ? kKeepOfPrice : 1);
    }
  }
}

double Budget::plan_steps() {
  const double share = share_.value_or(1);
  const double reserve = share * std::max(kHorizonSeconds, kHorizonWindows * window_.value_or(0));
  balance_ = std::clamp(balance_, -reserve, (kMostAim - 1) * reserve);
  const double aim = share * std::max(1 + balance_ / reserve, kLeastAim);

  const double waking = hooks_[0].value_or(0);
  const double resting = std::min(hooks_[1].value_or(kAssumedRestingCost * waking), waking);
  const double fixed = resting + exchanges_.value_or(0);
  const double left =
      std::max(aim - fixed, std::min(kChecksPerFixedCost * fixed, kMostOverBudget * share));
  const double finding = waking - resting;
  waking_share_ = finding <= kMostForFindingSites * left
                      ? 1
                      : std::max(kMostForFindingSites * left / finding, kLeastWakingShare);
  return std::max(left - waking_share_ * finding, (1 - kMostForFindingSites) * left);
}

void Budget::plan_sites(double allowance) {
  std::array<Ratio, kSensors> mean_prices{};
  for (const Account& account : accounts_) {
    const double demand = account.demand.value_or(0);
    if (account.price.below > 0) {
      mean_prices[static_cast<int>(account.sensor)].add(
          {demand * account.price.value_or(0), demand}, 1);
    }
  }
  std::vector<Bid> bids;
  std::vector<Account*> bidders;
  for (Account& account : accounts_) {
    const double mean = mean_prices[static_cast<int>(account.sensor)].value_or(0);
    if (mean <= 0 || account.demand.below <= 0) continue;
    // With the square root, cheap sites are favoured and dear ones are still looked at. Each sensor
    // has its own unit of work, so merit is relative to the sensor.
    const double price = std::max(account.price.value_or(mean), kLeastRelativePrice * mean);
    bids.push_back({account.demand.value_or(0) * price, std::sqrt(mean / price)});
    bidders.push_back(&account);
  }
  if (bids.empty()) return;
  // A site that has never been seen has the mean price, and costs nothing yet.
  bids.push_back({0, 1});
  allocate(bids, allowance);
  for (size_t i = 0; i < bidders.size(); ++i) bidders[i]->rate = bids[i].rate;
  for (int sensor = 0; sensor < kSensors; ++sensor) {
    if (mean_prices[sensor].above > 0) first_rates_[sensor] = bids.back().rate;
  }
}

}  // namespace aegis
