// Faulty jobs on every route: what is flagged, and the evidence that comes with it.
#include "rig.h"

namespace aegis::emulator {
namespace {

using enum Route;

constexpr Position kElement{0, 133, 201};
constexpr Position kItsBlock{0, 128, 128};

void add_fault(Job& job, Fault::Stage stage, Position at, double amount) {
  job.fault.stage = stage;
  job.fault.effect = Fault::Effect::kAdd;
  job.fault.anchor = at;
  job.fault.amount = amount;
}

void expect_at(Position got, Position wanted) {
  EXPECT_EQ(std::tie(got.batch, got.row, got.col), std::tie(wanted.batch, wanted.row, wanted.col));
}

class Judge : public Rig, public testing::WithParamInterface<Route> {
 protected:
  Job faulty_job() {
    Job job = job_for({.route = GetParam(), .b = Layout::kCols, .addend = Layout::kOneRow});
    add_fault(job, Fault::Stage::kStore, kElement, 100);
    return job;
  }
};

TEST_P(Judge, PostsAFaultyBlockWithItsEvidence) {
  const Job job = faulty_job();
  run(job);
  ASSERT_EQ(letters(), 1);
  expect_at(flag(0).block, kItsBlock);
  EXPECT_EQ(flag(0).flagged_blocks, 1);
  EXPECT_EQ(flag(0).ticket.step, 42);
  EXPECT_EQ(flag(0).score, score(flag(0).sums, job.ticket.tolerance));
  EXPECT_EQ(flag(0).store_differs, GetParam() != kOwn);
  EXPECT_EQ(flag(0).sm, GetParam() == kFused ? 1 : -1);
  EXPECT_NE(job.operands.out.bits(kElement), output_bits_at(job, kElement));

  const Letter& letter = backend_->outbox().memory->letters[0];
  const Operands block = block_of(job.operands, kItsBlock);
  const PackedBlock packed(block, backend_->outbox().arena + letter.evidence_offset);
  EXPECT_EQ(letter.evidence_bytes, packed.bytes);
  for (const auto part :
       {&Operands::a, &Operands::b, &Operands::addend, &Operands::out, &Operands::accumulator}) {
    EXPECT_TRUE(same_bits(packed.parts.*part, block.*part));
  }
  EXPECT_TRUE(same_bits(inspect(job, kItsBlock).sums, flag(0).sums));
  EXPECT_EQ(letters(), 1);
}

TEST_P(Judge, LeavesTheLargestResidualForTheOutlierSensor) {
  ResidualPeak peak;
  Job healthy = job_for({.route = GetParam()});
  Job faulty = faulty_job();
  healthy.peak = faulty.peak = &peak;
  faulty.ticket.widening = 2;
  run(healthy);
  EXPECT_GT(peak.value, 0);
  EXPECT_LT(peak.value, 1);
  run(faulty);
  run(healthy);
  ASSERT_EQ(letters(), 1);
  EXPECT_FLOAT_EQ(peak.value, 2 * flag(0).score);
}

TEST_P(Judge, AReplayAmongZerosRepeatsTheSums) {
  Job job = job_for({.route = GetParam()});
  job.ticket.tolerance.stored_relative = job.ticket.tolerance.relative = 0;
  run(job);
  ASSERT_EQ(letters(), 1);
  const Flag worst = flag(0);
  EXPECT_EQ(worst.flagged_blocks, job.operands.out.blocks());
  for (int64_t i = 0; i < job.operands.out.blocks(); ++i) {
    const BlockSums sums = inspect(job, job.operands.out.block_position(i)).sums;
    EXPECT_LE(score(sums, job.ticket.tolerance), worst.score);
  }

  const Job replay = job_for({.route = GetParam(), .a_scale = 0, .b_scale = 0});
  const Operands saved = block_of(job.operands, worst.block);
  backend_->copy(replay.operands.a.row_band(worst.block), saved.a, nullptr);
  backend_->copy(replay.operands.b.col_band(worst.block), saved.b, nullptr);
  EXPECT_TRUE(same_bits(inspect(replay, worst.block).sums, worst.sums));
}

TEST_P(Judge, CountsBlocksWithNonFiniteInputs) {
  const Job job = job_for({.route = GetParam()});
  store_value(job.operands.a.address({0, 130, 7}), DType::kBFloat16, INFINITY);
  run(job);
  EXPECT_EQ(letters(), 0);
  EXPECT_EQ(tally(Tally::kNonFinite), job.operands.out.block_cols());
}

TEST_P(Judge, FlagsANonFiniteOutputOfFiniteInputs) {
  Job job = faulty_job();
  job.fault.amount = NAN;
  run(job);
  ASSERT_EQ(letters(), 1);
  EXPECT_EQ(flag(0).score, INFINITY);
}

TEST_P(Judge, PostsWithoutEvidenceIfTheArenaIsFull) {
  start(1024);
  run(faulty_job());
  ASSERT_EQ(letters(), 1);
  EXPECT_EQ(backend_->outbox().memory->letters[0].evidence_bytes, 0);
}

TEST_P(Judge, CountsAFlagThatFindsNoLetter) {
  backend_->outbox().words->cursor = uint64_t{kLetters} << 32;
  run(faulty_job());
  EXPECT_EQ(letters(), 0);
  EXPECT_EQ(tally(Tally::kDropped), 1);
}

TEST_P(Judge, OnlyComputesWithoutScratchIfAskedTo) {
  Job job = faulty_job();
  job.goal = Job::Goal::kCompute;
  machine.out_of_memory = true;
  run(job);
  EXPECT_EQ(letters(), 0);
  const Matrices& out = job.operands.out;
  int changed = 0;
  for_each_position(out, [&](Position at) { changed += out.bits(at) != output_bits_at(job, at); });
  EXPECT_EQ(changed, 1);
}

INSTANTIATE_TEST_SUITE_P(, Judge, testing::Values(kOwn, kWide, kFused),
                         [](const auto& route) { return to_string(route.param); });

using Accumulators = Rig;

TEST_F(Accumulators, ShowAFaultThatRoundingHides) {
  for (const Route route : {kWide, kFused}) {
    start();
    Job job = job_for({.route = route});
    add_fault(job, Fault::Stage::kAccumulator, kElement, 0x1p-9);
    run(job);
    ASSERT_EQ(letters(), 1);
    expect_at(flag(0).block, kItsBlock);
    const double right = accumulator_at(job.operands.a, job.operands.b, kElement);
    EXPECT_EQ(
        inspect(job, kItsBlock).accumulator[kElement.row % kBlock * kBlock + kElement.col % kBlock],
        static_cast<float>(right + 0x1p-9));
  }
}

TEST_F(Accumulators, AreComparedExactlyWithWhatWasStored) {
  // On the fused route the first tile is read back by its storer, and the last by the multipliers.
  machine.clusters = 1;
  for (const Route route : {kWide, kFused}) {
    for (const Position at : {Position{0, 5, 2}, kElement, Position{0, 135, 263}}) {
      start();
      Job job = job_for({.route = route, .k = 16, .alpha = -1});
      job.fault.stage = Fault::Stage::kStore;
      job.fault.mask = 1 << 16;
      job.fault.anchor = at;
      run(job);
      ASSERT_EQ(letters(), 1);
      expect_at(flag(0).block, {0, at.row / kBlock * kBlock, at.col / kBlock * kBlock});
      EXPECT_TRUE(flag(0).store_differs);
      EXPECT_EQ(flag(0).flagged_blocks, 1);
      EXPECT_LT(score(flag(0).sums, job.ticket.tolerance), 1);
    }
  }
}

TEST_F(Accumulators, OfOneSmAreAllHitAndItIsNamed) {
  Job job = job_for({.route = kFused, .m = 256, .n = 512, .k = 16});
  add_fault(job, Fault::Stage::kAccumulator, {}, 1);
  job.fault.shape = Fault::Shape::kSm;
  job.fault.extent = 2;
  run(job);
  ASSERT_EQ(letters(), 1);
  EXPECT_EQ(flag(0).sm, 2);
  EXPECT_EQ(flag(0).flagged_blocks, 2);
}

TEST_F(Accumulators, OfAPanelAreReportedInTheWholeOutput) {
  Job job = job_for({.route = kWide});
  job.origin = {2, 256, 0};
  job.fault.previous.rows += job.origin.row;
  add_fault(job, Fault::Stage::kAccumulator, {2, 256 + kElement.row, kElement.col}, 1);
  run(job);
  ASSERT_EQ(letters(), 1);
  expect_at(flag(0).block, {2, 256 + kItsBlock.row, kItsBlock.col});
  EXPECT_TRUE(same_bits(inspect(job, flag(0).block).sums, flag(0).sums));
}

}  // namespace
}  // namespace aegis::emulator
