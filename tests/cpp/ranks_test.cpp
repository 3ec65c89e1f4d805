// The schedule and the gate, on simulated jobs of any size.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

#include "ranks/gate.h"
#include "sensors/outlier/rule.h"

namespace aegis {
namespace {

using enum Gate::Stand;

std::vector<int> everyone(int world) {
  std::vector<int> ranks(world);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// Delivers each link's messages in order, and the links in a random order.
class Network {
 public:
  explicit Network(int world) : sent_(world) {
    for (int rank = 0; rank < world; ++rank) {
      gates_.emplace_back(Branch(rank, world), [this, rank](int peer, const Message& message) {
        ++sent_[rank];
        queues_[{rank, peer}].push_back(message);
        busy_.emplace_back(rank, peer);
      });
    }
  }

  Gate& operator[](int rank) { return gates_[rank]; }

  /// Returns the number of ranks that are still waiting.
  int64_t deliver() {
    while (!busy_.empty()) {
      std::swap(busy_[random_() % busy_.size()], busy_.back());
      const auto link = busy_.back();
      busy_.pop_back();
      const Message message = queues_[link].front();
      queues_[link].erase(queues_[link].begin());
      gates_[link.second].receive(link.first, message);
    }
    return std::ranges::count(gates_, kWaiting, &Gate::stand);
  }

  int64_t arrive_but(int missing) {
    for (int rank = 0; rank < std::ssize(gates_); ++rank) {
      if (rank != missing) gates_[rank].set(kWaiting);
    }
    return deliver();
  }

  [[nodiscard]] int most_sent() const { return std::ranges::max(sent_); }

 private:
  std::deque<Gate> gates_;
  std::map<std::pair<int, int>, std::vector<Message>> queues_;
  std::vector<std::pair<int, int>> busy_;
  std::vector<int> sent_;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
};

TEST(Ranks, NeighboursAreMutualAndFewAtAnySize) {
  for (const int world : {1, 2, 3, 9, 10, 12, 16, 17, 1024, 16384}) {
    const std::vector<int> members = everyone(world);
    for (int rank = 0; rank < world; rank += 1 + world / 64) {
      const std::vector<int> near = neighbours(members, rank);
      if (world <= 9 || world > 16) {
        EXPECT_EQ(near.size(), std::min(world - 1, kMostNeighbours));
      }
      for (const int peer : near) EXPECT_EQ(std::ranges::count(neighbours(members, peer), rank), 1);
    }
  }
}

TEST(Ranks, EveryParameterHasOneTurnInAnyCycle) {
  for (const double budget : {0.001, 0.004, 0.03, 0.1, 1.0}) {
    const Schedule schedule(budget);
    EXPECT_GE(static_cast<double>(schedule.cycle()) * budget, 0.25);
    std::vector<int> turns(21);
    for (int64_t step = 77; step < 77 + schedule.cycle(); ++step) {
      const auto turn = schedule.turn(step);
      for (int64_t index = turn ? turn->first : 21; index < 21; index += turn->stride)
        ++turns[index];
    }
    EXPECT_EQ(turns, std::vector(21, 1));
  }
}

TEST(Gate, WaitsForTheLastRankAndCostsTheSameAtAnySize) {
  for (const int world : {16, 256, 16384}) {
    Network job(world);
    EXPECT_EQ(job.arrive_but(world - 1), world - 1);
    job[world - 1].set(kWaiting);
    EXPECT_EQ(job.deliver(), 0);
    EXPECT_EQ(job.arrive_but(-1), 0);
    EXPECT_EQ(job.most_sent(), 2 * (Branch::kFanOut + 1));
  }
}

TEST(Gate, GoesOnWithoutAnAbsentRankWhereverItIs) {
  for (const int absent : {0, 1, 29}) {
    Network job(30);
    job[absent].set(kAbsent);
    EXPECT_EQ(job.arrive_but(absent), 0);
    EXPECT_EQ(job.arrive_but(absent), 0);
    job[absent].set(kWorking);
    job.deliver();
    EXPECT_EQ(job.arrive_but(absent), 29);
  }
}

TEST(Gate, WaitsAgainForARankThatGaveUp) {
  Network job(30);
  EXPECT_EQ(job.arrive_but(3), 29);
  job[20].set(kWorking);
  job.deliver();
  job[3].set(kWaiting);
  EXPECT_EQ(job.deliver(), 29);
  job[20].set(kWaiting);
  EXPECT_EQ(job.deliver(), 0);
}

TEST(Gate, OpensOnBothSidesOfALostRank) {
  Network job(30);
  EXPECT_EQ(job.arrive_but(1), 29);
  for (const int relative : Branch(1, 30).relatives()) job[relative].lose(1);
  EXPECT_EQ(job.deliver(), 0);
  EXPECT_FALSE(job[0].whole());
}

TEST(Outlier, NeedsToBeFarAbovePeersAndRoundOffThreeTimesInARow) {
  const auto warnings = [](float peers, std::initializer_list<float> residuals) {
    OutlierRule rule;
    size_t count = 0;
    for (const float residual : residuals) {
      const std::vector<Residual> theirs{{1, peers}};
      count += rule.observe({0, {{1, residual}}, {{1, theirs}, {2, theirs}}}).outliers.size();
    }
    return count;
  };
  EXPECT_EQ(warnings(0.2, {50, 50, 50, 50}), 1);
  EXPECT_EQ(warnings(0.2, {50, 50, 0.2, 50, 50}), 0);
  EXPECT_EQ(warnings(0, {9, 9, 9}), 0);
  EXPECT_EQ(warnings(5, {50, 50, 50}), 0);
}

}  // namespace
}  // namespace aegis
