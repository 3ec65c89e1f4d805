// The budget's decisions, in simulated time.
#include "core/budget.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "core/allocation.h"
#include "core/durations.h"

namespace aegis {
namespace {

/// A program whose steps visit each site once.
class Simulation {
 public:
  struct Operation {
    Site* site;
    double seconds;
    /// Of a check, as a share of `seconds`.
    double price;
    int64_t checks = 0;
  };

  explicit Simulation(double share) : budget(share) {}

  void add(int count, double seconds, double price, SensorId sensor = SensorId::kMatmul) {
    for (int i = 0; i < count; ++i) {
      const LayerId layer = sites_.layer(std::to_string(operations.size()));
      operations.push_back({&sites_.find({sensor, layer, "forward", {}, 0}), seconds, price});
    }
  }

  /// Returns the overhead of these steps.
  double run(int steps) {
    double own = 0;
    double spent = 0;
    for (Operation& operation : operations) operation.checks = 0;
    for (int i = 0; i < steps; ++i) {
      for (Operation& operation : operations) {
        const double cost = visit(operation);
        budget.pass(operation.seconds + cost);
        own += operation.seconds;
        spent += cost;
      }
      budget.begin_step(++step_);
    }
    return spent / own;
  }

  Budget budget;
  std::vector<Operation> operations;
  double resting_hook = 0;
  double waking_hook = 0;
  /// Of a replay, which every check then asks for.
  double replay = 0;

 private:
  double visit(Operation& operation) {
    double cost = budget.resting() ? resting_hook : waking_hook;
    budget.charge(Cost::kHooks, cost);
    if (!budget.admit(*operation.site, step_, operation.seconds)) return cost;
    ++operation.checks;
    budget.charge(Cost::kChecks, operation.price * operation.seconds, operation.site);
    cost += operation.price * operation.seconds;
    if (replay == 0 || !budget.affords(Cost::kVerification)) return cost;
    budget.charge(Cost::kVerification, replay, operation.site);
    return cost + replay;
  }

  Sites sites_;
  int64_t step_ = 0;
};

TEST(Budget, ReachesAnyShareThatIsAskedFor) {
  for (const double share : {0.002, 0.004, 0.01, 0.02, 0.05}) {
    Simulation job(share);
    job.add(40, 2e-3, 0.05);
    job.add(8, 5e-3, 0.2, SensorId::kAttention);
    job.run(100);
    EXPECT_NEAR(job.run(1500) / share, 1, 0.12) << share;
  }
}

TEST(Budget, ChecksEverythingThatItCanAfford) {
  Simulation job(0.02);
  job.add(20, 5e-3, 0.01);
  job.run(20);
  job.run(50);
  for (const auto& operation : job.operations) EXPECT_EQ(operation.checks, 50);
}

TEST(Budget, FavoursCheapSitesAndStarvesNone) {
  Simulation job(0.004);
  job.add(20, 5e-3, 0.01);
  job.add(2, 5e-3, 1);
  job.run(200);
  job.run(4000);
  EXPECT_GT(job.operations.front().checks, 5 * job.operations.back().checks);
  EXPECT_GT(job.operations.back().checks, 20);
}

TEST(Budget, FollowsAChangeOfShapeInEitherDirection) {
  Simulation job(0.004);
  job.add(50, 4e-3, 0.01);
  job.run(200);
  for (const double price : {0.1, 0.01}) {
    for (auto& operation : job.operations) operation.price = price;
    job.run(300);
    EXPECT_NEAR(job.run(600) / 0.004, 1, 0.2) << price;
  }
}

TEST(Budget, RestsInStepsWhereFindingSitesWouldTakeItAll) {
  Simulation job(0.004);
  job.add(200, 5e-4, 0.03);
  job.resting_hook = 5e-7;
  job.waking_hook = 4e-6;
  job.run(200);
  EXPECT_NEAR(job.run(2000) / 0.004, 1, 0.2);
  for (const auto& operation : job.operations) EXPECT_GT(operation.checks, 50);
}

TEST(Budget, StillChecksIfTheHooksAloneExceedIt) {
  Simulation job(0.004);
  job.add(200, 1e-4, 0.05);
  job.resting_hook = 2e-6;
  job.waking_hook = 5e-6;
  job.run(500);
  EXPECT_LT(job.run(6000), 0.02 + 0.004);
  for (const auto& operation : job.operations) EXPECT_GT(operation.checks, 100);
}

TEST(Budget, IsOverrunByAtMostAQuarterIfItCoversTheHooks) {
  for (const double fixed : {0.3, 0.6, 0.95}) {
    Simulation job(0.01);
    job.add(100, 1e-3, 0.05);
    job.resting_hook = fixed * 0.01 * 1e-3;
    job.waking_hook = 2 * job.resting_hook;
    job.run(500);
    EXPECT_NEAR(job.run(3000) / 0.01, 1.05, 0.2) << fixed;
  }
}

TEST(Budget, SoonForgetsWhatTheFirstStepsHooksCost) {
  Simulation job(0.004);
  job.add(50, 1e-3, 0.01);
  job.budget.charge(Cost::kHooks, 0.1);
  job.budget.pass(5);
  job.run(150);
  job.run(100);
  for (const auto& operation : job.operations) EXPECT_GT(operation.checks, 10);
}

TEST(Budget, HoldsInAStormOfFlags) {
  Simulation job(0.004);
  job.add(50, 4e-3, 0.01);
  job.run(100);
  job.replay = 0.01;
  job.run(300);
  EXPECT_LT(job.run(3000), 1.25 * 0.004);
  for (const auto& operation : job.operations) EXPECT_GT(operation.checks, 0);
}

TEST(Budget, DrawsAlikeOnRanksThatMetTheirLayersInAnotherOrder) {
  const auto draws = [](const std::vector<const char*>& order) {
    Sites sites;
    Budget budget(0.01);
    std::map<std::string, std::vector<int64_t>> steps;
    for (int64_t step = 0; step < 400; ++step) {
      for (const char* name : order) {
        const Site& site = sites.find({SensorId::kMatmul, sites.layer(name), "forward", {}, 0});
        if (budget.admit(site, step, 1)) steps[name].push_back(step);
      }
    }
    return steps;
  };
  auto steps = draws({"up", "down"});
  EXPECT_EQ(steps, draws({"down", "up"}));
  EXPECT_NE(steps["up"], steps["down"]);
  EXPECT_NEAR(steps["up"].size(), 100, 30);
}

TEST(Allocation, SpendsTheAllowanceAndGivesEachSiteAQuarterOfTheEvenRate) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::vector<Bid> bids(1 + seed % 30);
    double full = 0;
    for (size_t i = 0; i < bids.size(); ++i) {
      bids[i] = {std::exp(-9 * uniform(hash_of(seed, i, 0))),
                 std::exp(-4 * uniform(hash_of(seed, i, 1)))};
      full += bids[i].full_cost;
    }
    const double even = std::exp(-6 * uniform(hash_of(seed)));
    allocate(bids, even * full);
    double spent = 0;
    for (const Bid& bid : bids) {
      spent += bid.rate * bid.full_cost;
      ASSERT_GE(bid.rate, even / 4.001);
      ASSERT_LE(bid.rate, 1);
    }
    ASSERT_NEAR(spent / (even * full), 0.995, 0.006) << seed;
  }
}

TEST(Durations, FindsASmallExcessUnderDriftAndPreemption) {
  for (const bool sparse : {false, true}) {
    for (const uint64_t sampled_in : {1, 4}) {
      Durations durations(sparse);
      int64_t demanded = 0;
      constexpr int kCalls = 40000;
      for (int call = 0; call < kCalls; ++call) {
        const double own = 1 + 0.2 * std::sin(call / 4000.0);
        const auto time = [&](Span span, double seconds) {
          const bool preempted = hash_of(call, span) % 20 == 0;
          if (durations.wants(span)) durations.record(span, seconds + (preempted ? 9 : 0));
        };
        const bool sampled = hash_of(call) % sampled_in == 0;
        const bool demand = sampled && durations.demands_baseline();
        demanded += demand ? 1 : 0;
        if (!sampled || demand) time(Span::kBaseline, own);
        if (sampled) time(Span::kReplacement, 1.02 * own);
      }
      EXPECT_NEAR(durations.price(Span::kReplacement).value_or(0), 0.02, 0.005);
      EXPECT_LT(demanded, kCalls / 1000);
    }
  }
}

}  // namespace
}  // namespace aegis
