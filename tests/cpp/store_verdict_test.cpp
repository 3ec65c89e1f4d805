// Verdicts on a block whose output, read back, was not what had been rounded.
#include "fixtures.h"
#include "sensors/matmul/verdict.h"

namespace aegis::testing {
namespace {

using enum Verdict;

constexpr int64_t kStoredSide = 16;
constexpr Position kElement{0, 3, 5};

class StoreVerdict : public ::testing::Test {
 protected:
  StoreVerdict() {
    multiply({.a = a_.view(), .b = b_.view(), .addend = {}, .out = accumulator_.view()});
    // With an epilogue, the reference allows an error in the last bit.
    flag_.ticket.call.alpha = 2;
    flag_.store_differs = true;
    for (Matrix* out : {&right_, &wrong_})
      out->set([&](Position at) { return 2 * accumulator_.matrices().value(at); });
    const Matrices out = wrong_.matrices();
    store_bits(out.address(kElement), out.dtype, out.bits(kElement) ^ 1);
  }

  /// `replayed` is the output of both replays, if there are any.
  Ruling ruling(Route route, const Matrix& stored, const Matrix* replayed, bool may_race = false) {
    flag_.ticket.route = route;
    const Operands block{a_.matrices(), b_.matrices(), Matrices{}, stored.matrices(),
                         route == Route::kWide ? accumulator_.matrices() : Matrices{}};
    const Reference reference(block, flag_.ticket);
    EXPECT_TRUE(reference.wrong(block.out, block.accumulator).none());
    std::vector<Observation> replays;
    if (replayed != nullptr) replays.assign(2, {{}, replayed->matrices(), accumulator_.matrices()});
    return rule({flag_, block, reference, replays, may_race});
  }

  Matrix a_{DType::kBFloat16, kStoredSide, 64, 1};
  Matrix b_{DType::kBFloat16, 64, kStoredSide, 2};
  Matrix accumulator_{DType::kFloat32, kStoredSide, kStoredSide};
  Matrix right_{DType::kBFloat16, kStoredSide, kStoredSide};
  Matrix wrong_{DType::kBFloat16, kStoredSide, kStoredSide};
  Flag flag_;
};

TEST_F(StoreVerdict, TheLastBitOfOneElementIsCorruption) {
  for (const Route route : {Route::kWide, Route::kFused}) {
    const Ruling found = ruling(route, wrong_, &right_);
    EXPECT_EQ(found.verdict, kCorruption);
    EXPECT_EQ(found.elements, BlockMask().set(index_in_block(kElement)));
    EXPECT_EQ(ruling(route, wrong_, &wrong_).verdict, kReproducible);
    EXPECT_EQ(ruling(route, wrong_, &right_, true).verdict, kUnrepeatable);
  }
}

TEST_F(StoreVerdict, WithoutAReplayOnlySavedAccumulatorsDecide) {
  EXPECT_EQ(ruling(Route::kWide, wrong_, nullptr).verdict, kCorruption);
  EXPECT_EQ(ruling(Route::kFused, wrong_, nullptr).verdict, std::nullopt);
}

TEST_F(StoreVerdict, TheFlagAloneProvesNothing) {
  for (const Route route : {Route::kWide, Route::kFused})
    EXPECT_EQ(ruling(route, right_, &right_).verdict, std::nullopt);
}

TEST_F(StoreVerdict, ABiasThatChangedBetweenTheRowsOfItsCopyBlamesNoDevice) {
  Matrix copy(DType::kBFloat16, kStoredSide, kStoredSide);
  Matrices bias = right_.matrices();
  bias.row_stride = 0;
  copy.set([](Position at) { return static_cast<double>(at.col); });
  EXPECT_FALSE(is_torn(bias, copy.matrices()));
  copy.set([](Position at) { return at.row < 5 ? 100.0 : 200.0; });
  EXPECT_TRUE(is_torn(bias, copy.matrices()));
  EXPECT_FALSE(is_torn(right_.matrices(), copy.matrices()));

  const Operands block{a_.matrices(), b_.matrices(), copy.matrices(), right_.matrices(), {}};
  const Reference reference(block, flag_.ticket);
  const std::vector<Observation> replays(2, {{}, right_.matrices(), {}});
  Trail trail{flag_, block, reference, replays};
  EXPECT_EQ(rule(trail).verdict, kReproducible);
  trail.torn = true;
  EXPECT_EQ(rule(trail).verdict, kSuspect);
  trail.writes_may_race = true;
  EXPECT_EQ(rule(trail).verdict, kUnrepeatable);
}

}  // namespace
}  // namespace aegis::testing
