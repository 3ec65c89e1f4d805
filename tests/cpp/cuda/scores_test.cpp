// The attention kernels' own sources on the emulated device.
#include <algorithm>

#include "backend/cuda/scores/schedule.h"
#include "scores_rig.h"

namespace aegis::emulator {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)
using Target = scores::Strike::Target;

class CudaScores : public ScoresRig {
 protected:
  void expect_right() {
    forward();
    backward();
    expect_right_results();
    expect_right_prints();
    EXPECT_FALSE(judge());
  }

  void expect_right(const Shape& shape) {
    make(shape);
    expect_right();
  }

  static scores::Strike flip(Target target, Position at, int bit) {
    scores::Strike strike{target, {}};
    strike.fault.mask = 1U << bit;
    strike.fault.anchor = at;
    strike.fault.previous = Matrices::dense(nullptr, DType::kFloat32, 4, 512, 512);
    return strike;
  }
};

TEST_F(CudaScores, MatchesFp64InEveryTypeAndWidth) {
  expect_right({.dtype = DType::kBFloat16, .width = 64, .causal = false});
  expect_right({.dtype = DType::kBFloat16, .width = 128});
  expect_right({.dtype = DType::kFloat16, .width = 64});
  expect_right({.dtype = DType::kFloat16, .width = 128, .causal = false, .queries = 70});
}

TEST_F(CudaScores, GoesRoundItsRingsOfStages) {
  machine.clusters = 1;
  start();
  expect_right({.width = 64, .queries = 512, .keys = 512});
  expect_right({.width = 128, .causal = false, .queries = 64, .keys = 769});
}

TEST_F(CudaScores, SharesKeysAmongHeadsAndKeepsABatchApart) {
  machine.clusters = 1;
  start();
  expect_right({.batch = 2, .heads = 4, .kv_heads = 2, .queries = 33, .keys = 33});
  expect_right({.width = 128, .heads = 3, .queries = 130, .keys = 130});
}

TEST_F(CudaScores, SharesOutTheHeadsOfFewTilesAndRepeatsThatInAReplay) {
  machine.clusters = 1;
  start();
  for (const int64_t width : {64, 128}) {
    make({.width = width, .batch = 2, .heads = 3, .queries = 40, .keys = 40});
    ASSERT_EQ(gpu::flash::ways_for(problem_, backend_->identity().sms), 2);
    expect_right();
    // Two heads that cancel make the order of the sums show in the rounded results.
    for_each_position(view(kQ).part({0, 0, 0}, 1, 40, width), [&](Position at) {
      for (const int head : {1, 2}) {
        const Position to{head, at.row, at.col};
        store_value(view(kQ).address(to), shape_.dtype, view(kQ).value(at));
        store_value(view(kDO).address(to), shape_.dtype,
                    (head == 1 ? 0x1p16 : -0x1p16) * view(kDO).value(at));
      }
    });
    forward();
    backward();
    const auto original_bits = bits_of({kDK, kDV});
    const attention::Problem original = problem_;
    problem_.batch = 1;
    backward({});
    EXPECT_NE(bits_of({kDK, kDV}), original_bits);
    fused_->backward({{problem_, {}, {}, &original}}, nullptr);
    EXPECT_EQ(bits_of({kDK, kDV}), original_bits);
  }
}

TEST_F(CudaScores, ReplaysOneHeadOfACallWhoseHeadsWereSharedOut) {
  machine.clusters = 1;
  start();
  make({.batch = 2, .heads = 3, .queries = 40, .keys = 40});
  ASSERT_EQ(gpu::flash::ways_for(problem_, backend_->identity().sms), 2);
  forward();
  const attention::Problem original = problem_;
  problem_.batch = problem_.heads = 1;
  backward({});
  const auto alone = bits_of({kDK, kDV});
  store_value(view(kDK).address({}), shape_.dtype, NAN);
  fused_->backward({{problem_, {}, {}, &original}}, nullptr);
  EXPECT_EQ(bits_of({kDK, kDV}), alone);
}

TEST_F(CudaScores, MasksUnequalLengths) {
  expect_right({.queries = 300, .keys = 129});
  expect_right({.width = 128, .queries = 65, .keys = 260});
  expect_right({.causal = false, .queries = 1, .keys = 1});
}

TEST_F(CudaScores, KeepsPackedSequencesApart) {
  for (const int64_t width : {64, 128}) {
    make({.width = width,
          .causal = width == 128,
          .heads = 2,
          .queries = 290,
          .keys = 230,
          .query_starts = {3, 10, 10, 15, 150, 150, 281},
          .key_starts = {0, 9, 20, 20, 151, 151, 220}});
    // These rows belong to no group, and lie next to rows that do.
    for (const int part : {kQ, kDO}) {
      for (const int row : {2, 10, 281})
        store_value(whole_[part].address({0, row, 0}), shape_.dtype, NAN);
    }
    for (const int part : {kK, kV}) {
      for (const int row : {9, 220})
        store_value(whole_[part].address({0, row, 0}), shape_.dtype, NAN);
    }
    expect_right();
  }
}

TEST_F(CudaScores, WritesNothingForOffsetsThatMakeNoSense) {
  expect_right({.query_starts = {-500, 9000, 40, 40}, .key_starts = {0, 10, 9000, 5}});
}

TEST_F(CudaScores, GivesTheSameBitsWhateverIsDrawn) {
  for (const int64_t width : {64, 128}) {
    // With two tiles of keys, the order of dQ's atomics cannot matter.
    make({.width = width, .causal = false, .queries = 128, .keys = 256});
    const auto run = [&](scores::Draw draw, const scores::Strike& strike) {
      forward(draw, strike);
      backward(draw, strike);
      return bits_of({kO, kLse, kDQ, kDK, kDV});
    };
    const auto unchecked = run({}, {});
    EXPECT_EQ(run(kAll, {}), unchecked);
    EXPECT_EQ(run(kAll, flip(Target::kScores, {3, 0, 0}, 30)), unchecked);
  }
}

TEST_F(CudaScores, ChecksOnlyTheGroupsThatAreDrawn) {
  make({.heads = 6, .kv_heads = 6, .queries = 9, .keys = 9});
  scores::Draw half{.seed = 0, .rate = 0.5};
  while (half.seed < 64 && half.picks(0) == half.picks(1)) ++half.seed;
  forward(half);
  backward(half);
  int drawn = 0;
  for (int group = 0; group < 6; ++group) {
    drawn += half.picks(group) ? 1 : 0;
    EXPECT_EQ(ledger_.scores[group] != 0, half.picks(group));
    EXPECT_EQ(ledger_.keys[group] != 0, half.picks(group));
    EXPECT_EQ(backward_prints_[group], ledger_.scores[group]);
    EXPECT_EQ(sums_[(group * kSums + kEnergy) * 64] != 0, half.picks(group));
  }
  EXPECT_TRUE(drawn > 0 && drawn < 6);
  EXPECT_FALSE(judge(half));
}

TEST_F(CudaScores, FlagsEveryBitOfAScoreInEitherPass) {
  make({.queries = 40, .keys = 40});
  forward();
  backward();
  // The forward pass goes last, since its strikes spoil O.
  for (int bit = 0; bit < 32; ++bit) {
    const auto row = static_cast<int64_t>(hash_of(bit) % 40);
    const auto strike =
        flip(Target::kScores, {0, row, static_cast<int64_t>(hash_of(bit, 1) % (row + 1))}, bit);
    if (bit == 16) backward();
    bit < 16 ? backward(kAll, strike) : forward(kAll, strike);
    const auto flag = judge();
    ASSERT_TRUE(flag && flag->mismatch()) << bit;
  }
  forward(kAll, flip(Target::kScores, {0, 5, 6}, 30));
  backward(kAll, flip(Target::kScores, {0, 30, 39}, 30));
  EXPECT_FALSE(judge()) << "masked scores are left out";
}

TEST_F(CudaScores, PostsTheBlockWithItsInputs) {
  make({.width = 128, .batch = 2, .heads = 2, .queries = 200, .keys = 20});
  const auto strike = flip(Target::kScores, {3, 195, 17}, 0);
  forward(kAll, strike);
  backward(kAll, strike);
  EXPECT_FALSE(judge()) << "both passes strike the same score";
  backward();
  const auto flag = judge();
  ASSERT_TRUE(flag);
  EXPECT_EQ(flag->assessment.mismatches, 1);
  EXPECT_EQ(std::tuple(flag->group.sequence, flag->head, flag->block), std::tuple(1, 1, 1));

  const GroupViews source = scores::evidence_of(*flag);
  GroupViews copy = source;
  copy.move_to(backend_->outbox().arena + backend_->outbox().memory->letters[0].evidence_offset);
  EXPECT_TRUE(same_bits(copy[kQ], view(kQ, 1).part({1, 128, 0}, 1, 72, 128)));
  EXPECT_TRUE(same_bits(copy[kK], view(kK, 1)));
}

TEST_F(CudaScores, TakesTheIdentitiesFromTheAccumulators) {
  for (const int64_t width : {64, 128}) {
    make({.width = width, .heads = 2, .queries = 140, .keys = 140});
    forward();
    backward();
    const auto sum = [&](int which, int64_t channel) { return sums_[which * width + channel]; };
    std::vector<double> level(width);
    for_each_position(
        view(kDO), [&](Position at) { level[at.col] += view(kDO).value(at) * view(kO).value(at); });
    for (int64_t channel = 0; channel < width; ++channel) {
      EXPECT_NEAR(sum(kLevel + kOutputs, channel), level[channel], 1e-4);
      // Sums of rounded gradients would be off by 2^-9 of their size.
      EXPECT_LT(std::abs(sum(kResidual + kQueries, channel)),
                0x1p-19 * std::sqrt(sum(kEnergy + kQueries, channel)));
    }
  }
}

TEST_F(CudaScores, FlagsAStruckResult) {
  for (const auto& [target, part] :
       {std::pair{Target::kO, kO}, {Target::kDQ, kDQ}, {Target::kDK, kDK}, {Target::kDV, kDV}}) {
    make({.heads = 2, .kv_heads = 2, .queries = 30, .keys = 30});
    scores::Strike strike = flip(target, {1, 27, 43}, 0);
    strike.fault.effect = Fault::Effect::kSet;
    strike.fault.amount = 64;
    forward(kAll, strike);
    backward(kAll, strike);
    EXPECT_EQ(view(part, 1).value({0, 27, 43}), 64);
    const auto flag = judge();
    ASSERT_TRUE(flag) << int{part};
    EXPECT_FALSE(flag->mismatch());
    EXPECT_EQ(flag->group.kv_head, 1);
  }
}

TEST_F(CudaScores, FlagsAnErrorInDqOrDkThatIsSmallerThanTheirRounding) {
  make({.queries = 30, .keys = 30});
  forward();
  for (const Target target : {Target::kDQ, Target::kDK}) {
    scores::Strike strike = flip(target, {0, 27, 43}, 0);
    strike.fault.effect = Fault::Effect::kAdd;
    strike.fault.amount = 0x1p-11;
    backward(kAll, strike);
    EXPECT_TRUE(judge());
  }
}

TEST_F(CudaScores, ExcusesBadInputsAndFlagsABadResult) {
  for (const int part : {kQ, kK, kV, kDO}) {
    make({.queries = 20, .keys = 20});
    store_value(view(part).address({0, 19, 63}), shape_.dtype, INFINITY);
    forward();
    backward();
    EXPECT_NE(notes_[0] & (part == kDO ? kBadGradOut : kBadInput), 0);
    EXPECT_FALSE(judge());
  }
  make({.queries = 20, .keys = 20});
  scores::Strike strike = flip(Target::kDK, {0, 3, 4}, 0);
  strike.fault.effect = Fault::Effect::kSet;
  strike.fault.amount = NAN;
  forward();
  backward(kAll, strike);
  EXPECT_EQ(notes_[0], kBadBackward);
  EXPECT_TRUE(judge());
}

TEST_F(CudaScores, RefusesWhatItCannotRun) {
  make({.heads = 2, .kv_heads = 2});
  const int launches = machine.launches;
  problem_.parts[kV].strides[1] = 0;
  EXPECT_THROW(forward(), std::invalid_argument);
  problem_.keys = int64_t{1} << 30;
  EXPECT_THROW(backward(), std::invalid_argument);
  EXPECT_EQ(machine.launches, launches);

  machine.compute_capability = 100;
  start();
  EXPECT_EQ(scores::make_cuda_kernels(*backend_, host_), nullptr);
}

}  // namespace
}  // namespace aegis::emulator
