// Turns what checking has cost into a sampling rate for each site. It reads no clock and takes no
// lock: `Governor` does both.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/sites.h"

namespace aegis {

enum class Cost : uint8_t { kChecks, kHooks, kTrials, kVerification, kExchanges };
inline constexpr int kCosts = 5;

class Budget {
 public:
  /// `share` is that of the program's time. Empty checks everything.
  explicit Budget(std::optional<double> share);

  std::optional<uint64_t> admit(const Site& site, int64_t step, double work);
  /// Counts visits whose draws were made elsewhere.
  void count(const Site& site, double work_seen, double work_checked);
  [[nodiscard]] double rate(const Site& site) const;

  /// A cost with a site raises that site's price, and so lowers its rate.
  void charge(Cost cost, double seconds, const Site* site = nullptr);

  /// Moves the clock, within a step or to the beginning of `step`.
  void pass(double seconds);
  void begin_step(int64_t step);

  /// Whether nothing is sampled in this step, so that hooks need not even find their site. Steps
  /// rest only where finding sites would take too much of the budget.
  [[nodiscard]] bool resting() const { return resting_; }
  /// Whether work that can wait, a trial or the replay of a weak flag, may start now.
  [[nodiscard]] bool affords(Cost cost) const;

  [[nodiscard]] double elapsed() const { return elapsed_; }
  [[nodiscard]] double spent(Cost cost) const { return spent_[static_cast<int>(cost)]; }

 private:
  /// A ratio of two sums in which older terms fade.
  struct Ratio {
    double above = 0;
    double below = 0;

    [[nodiscard]] double value_or(double unknown) const {
      return below > 0 ? above / below : unknown;
    }
    void add(Ratio terms, double keep) {
      above = above * keep + terms.above;
      below = below * keep + terms.below;
    }
  };

  struct Account {
    SensorId sensor = SensorId::kMatmul;
    int64_t step = -1;
    int64_t visits = 0;
    double seen = 0;   ///< Work since the last plan.
    Ratio unpriced;    ///< Seconds and checked work that are not yet in the price.
    Ratio price;       ///< Seconds per unit of checked work.
    Ratio demand;      ///< Work per second of waking steps.
    double rate = -1;  ///< Within a waking step; negative until the site has been planned for.
  };

  Account& account_of(const Site& site);
  [[nodiscard]] double waking_rate(const Site& site) const;
  void plan();
  void close_window();
  /// Sets the share of steps that wake, and returns the share of time that is left for checks.
  double plan_steps();
  void plan_sites(double allowance);

  std::optional<double> share_;
  std::vector<Account> accounts_;
  /// For sites that have not been planned for.
  std::array<double, kSensors> first_rates_{};

  double elapsed_ = 0;
  std::array<double, kCosts> spent_{};
  /// What may still be spent, in seconds; negative is debt.
  double balance_ = 0;
  std::array<double, kCosts> debts_{};

  double in_step_ = 0;
  double last_step_ = 0;
  double waking_share_ = 1;
  bool resting_ = false;
  /// The hooks' seconds over the program's, in waking and in resting steps.
  std::array<Ratio, 2> new_hooks_{};
  std::array<Ratio, 2> hooks_{};
  double new_exchanges_ = 0;
  Ratio exchanges_;
  Ratio window_;
};

}  // namespace aegis
