// The replica sensor's verdict rules, on simulated jobs of any size.
#include "sensors/replica/votes.h"

#include <gtest/gtest.h>

#include <functional>
#include <numeric>

#include "core/portable.h"
#include "ranks/message.h"

namespace aegis {
namespace {

constexpr int64_t kFaultyStep = 70;
constexpr Verdict kCorruption = Verdict::kCorruption;
constexpr Verdict kSuspect = Verdict::kSuspect;

using Named = std::map<int, Verdict>;
/// Changes what a rank says of a parameter, whose index is the look's key.
using Change = std::function<void(int rank, int64_t step, Look&)>;

struct Job {
  int world = 3;
  std::optional<double> budget = std::nullopt;
  int64_t parameters = 24;
  int64_t shards = 0;
  int64_t steps = kFaultyStep + 128;
  int silent = -1;
  /// The most that any rank has sent in the last step.
  size_t most_bytes = 0;

  Named run(const Change& change) {
    const Schedule schedule(budget);
    std::vector<int> members(world);
    std::iota(members.begin(), members.end(), 0);
    std::vector<Votes> votes(world, Votes(schedule));
    Named named;
    for (int64_t step = 0; step < steps; ++step) {
      const std::optional<Turn> turn = schedule.turn(step);
      if (!turn) continue;
      std::vector<std::vector<Look>> looks(world);
      for (int rank = 0; rank < world; ++rank) {
        for (int64_t index = turn->first; index < parameters; index += turn->stride) {
          Look look{static_cast<uint64_t>(index), hash_of(index, step), hash_of(index, step, 1)};
          look.partners = votes[rank].partners(look.key);
          change(rank, step, look);
          looks[rank].push_back(look);
        }
      }
      most_bytes = 0;
      for (int rank = 0; rank < world; ++rank) {
        Round<Look> round{step, looks[rank], {}};
        for (const int peer : neighbours(members, rank)) {
          round.theirs[peer] = looks[peer];
          if (peer == silent && step >= kFaultyStep) round.theirs[peer].reset();
        }
        const size_t bytes = Message::of<Look>({}, step, round.mine).bytes();
        most_bytes = std::max(most_bytes, round.theirs.size() * bytes);
        for (const Parting& found : votes[rank].observe(round, parameters + shards).findings)
          named[rank] = found.verdict;
      }
    }
    return named;
  }
};

/// The first `count` parameters differ for good on some ranks, which agree among themselves.
Change spoil(int first_rank, int last_rank, uint64_t count = 1, int64_t from = kFaultyStep) {
  return [=](int rank, int64_t step, Look& look) {
    if (rank >= first_rank && rank <= last_rank && step >= from && look.key < count) ++look.weight;
  };
}

TEST(Votes, NameTheOddRankAloneAndCostTheSameAtAnySize) {
  for (const int world : {32, 512, 16384}) {
    Job job{.world = world, .parameters = 2, .steps = 3};
    EXPECT_EQ(job.run(spoil(7, 7, 1, 2)), (Named{{7, kCorruption}}));
    EXPECT_EQ(job.most_bytes, 8 * (16 + 2 * 40));
  }
}

class VotesAtBudget : public ::testing::TestWithParam<std::optional<double>> {
 protected:
  Job job_{.budget = GetParam()};
};

TEST_P(VotesAtBudget, NameOneOfThreeAndBothOfTwo) {
  EXPECT_EQ(job_.run(spoil(1, 1)), (Named{{1, kCorruption}}));
  job_.world = 2;
  EXPECT_EQ(job_.run(spoil(1, 1)), (Named{{0, kCorruption}, {1, kCorruption}}));
}

TEST_P(VotesAtBudget, AMissingVoteDoesNotMakeATie) {
  job_.silent = 2;
  EXPECT_EQ(job_.run(spoil(1, 1)), Named{});
}

TEST_P(VotesAtBudget, AFewParametersAreSuspectAndManyAreTheProgram) {
  EXPECT_EQ(job_.run(spoil(1, 1, 2)), (Named{{1, kSuspect}}));
  EXPECT_EQ(job_.run(spoil(1, 1, 8)), Named{});
}

TEST_P(VotesAtBudget, AMinorityIsSuspect) {
  job_.world = 5;
  EXPECT_EQ(job_.run(spoil(1, 2)), (Named{{1, kSuspect}, {2, kSuspect}}));
}

TEST_P(VotesAtBudget, RanksThatAllDifferAreTheProgram) {
  const Change noise = [](int rank, int64_t step, Look& look) {
    if (step >= kFaultyStep && look.key == 0) look.weight += rank;
  };
  EXPECT_EQ(job_.run(noise), Named{});
}

TEST_P(VotesAtBudget, ACauseInTheProgramExcusesADifference) {
  const std::function<void(Look&)> causes[] = {[](Look& look) { ++look.gradient; },
                                               [](Look& look) { ++look.settings; },
                                               [](Look& look) { look.written = 1; }};
  for (const auto& cause : causes) {
    const Change change = [&](int rank, int64_t step, Look& look) {
      if (rank != 1 || step < kFaultyStep || look.key != 0) return;
      ++look.weight;
      cause(look);
    };
    EXPECT_EQ(job_.run(change), Named{});
  }
}

TEST_P(VotesAtBudget, OneOddGradientAmongModelParallelRanksProvesNothing) {
  const Change atomics = [](int rank, int64_t step, Look& look) {
    spoil(1, 1)(rank, step, look);
    if (rank == 1 && step == kFaultyStep && look.key == 0) ++look.gradient;
  };
  EXPECT_EQ(job_.run(atomics), (Named{{1, kCorruption}}));
  job_.shards = 60;
  EXPECT_EQ(job_.run(atomics), (Named{{1, kSuspect}}));
}

TEST_P(VotesAtBudget, UpdatesThatMayRoundDifferentlyProveNothing) {
  const Change other_model = [](int rank, int64_t step, Look& look) {
    spoil(1, 1)(rank, step, look);
    look.hardware = rank == 1 ? 1 : 0;
  };
  EXPECT_EQ(job_.run(other_model), (Named{{1, kSuspect}}));
  // A large parameter shows another order of summation at once, and a small one much later.
  const Change other_kernel = [](int rank, int64_t step, Look& look) {
    spoil(1, 1)(rank, step, look);
    if (rank == 1 && step > 0 && look.key == 5) ++look.weight;
  };
  EXPECT_EQ(job_.run(other_kernel), (Named{{1, kSuspect}}));
}

TEST_P(VotesAtBudget, ShardsBesideTheReplicasCastNoDoubt) {
  const Change shard = [](int rank, int64_t step, Look& look) {
    spoil(1, 1)(rank, step, look);
    if (look.key == 5 || look.key == 6) look.weight += rank;
    if (look.key == 5) look.gradient += rank;
    if (look.key == 6) look.gradient = 0;
  };
  EXPECT_EQ(job_.run(shard), (Named{{1, kCorruption}}));
}

INSTANTIATE_TEST_SUITE_P(FullAndDefault, VotesAtBudget,
                         ::testing::Values(std::nullopt, Options::kDefaultBudget));

}  // namespace
}  // namespace aegis
