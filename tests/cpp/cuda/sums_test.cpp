// Healthy jobs on every route: the output, and each sum against extended precision.
#include "rig.h"

namespace aegis::emulator {
namespace {

using enum DType;
using enum Layout;
using enum Route;

class Sums : public Rig {
 protected:
  static void expect_near(Sum got, Sum exact, double unit, double energy_share) {
    EXPECT_NEAR(got.value, exact.value, 8 * unit * std::sqrt(exact.energy));
    EXPECT_NEAR(got.energy, exact.energy, energy_share * exact.energy);
  }

  void expect_right_sums(const Job& job, Position at) {
    const Inspection& seen = inspect(job, at);
    const Operands block = block_of(job.operands, at);
    const double unit = size_of(block.out.dtype) == 2 ? 0x1p-24 : 0x1p-52;
    expect_near(seen.sums.product, exact_product(job, block), unit, 1e-5);
    expect_near(seen.sums.stored, exact_sum(job, block.out), 4 * unit, 1e-5);
    expect_near(seen.sums.addend, exact_sum(job, block.addend), 4 * unit, 1e-5);
    if (job.ticket.route == kOwn) return expect_near(seen.sums.accumulator, {}, 0, 0);

    const Matrices accumulators =
        Matrices::dense(const_cast<float*>(seen.accumulator), kFloat32, 1, kBlock, kBlock)
            .part({}, 1, block.out.rows, block.out.cols);
    int wrong = 0;
    for_each_position(accumulators, [&](Position element) {
      wrong += accumulators.value(element) != accumulator_at(block.a, block.b, element) ? 1 : 0;
    });
    EXPECT_EQ(wrong, 0);
    // The fused route only estimates this energy.
    expect_near(seen.sums.accumulator, exact_sum(job, accumulators), unit,
                job.ticket.route == kFused ? 0.5 : 1e-5);
  }

  void expect_healthy(const Job& job) {
    const Matrices& out = job.operands.out;
    const int launches = machine.launches;
    run(job);
    EXPECT_EQ(machine.launches - launches, 2);
    EXPECT_EQ(letters(), 0);
    EXPECT_EQ(tally(Tally::kNonFinite), 0);
    int wrong = 0;
    for_each_position(out, [&](Position at) { wrong += out.bits(at) != output_bits_at(job, at); });
    EXPECT_EQ(wrong, 0);
    expect_right_sums(job, {});
    if (out.blocks() > 1) expect_right_sums(job, out.block_position(out.blocks() - 1));
    EXPECT_TRUE(gaps_intact());
  }
};

struct Case {
  const char* name;
  Problem problem;
};

void PrintTo(const Case& c, std::ostream* out) { *out << c.name; }

class Shapes : public Sums, public testing::WithParamInterface<Case> {};

TEST_P(Shapes, GiveTheRightOutputAndSums) { expect_healthy(job_for(GetParam().problem)); }

const Case kCases[] = {
    {"own_bf16", {.k = 261}},
    {"own_fp16_transposed", {.dtype = kFloat16, .a = kCols, .b = kCols, .out = kCols}},
    {"own_fp32_bias", {.dtype = kFloat32, .b = kCols, .addend = kOneRow, .alpha = 0.5, .beta = 2}},
    {"own_fp64", {.dtype = kFloat64, .m = 131, .n = 5, .k = 131, .a = kCols, .addend = kCols}},
    {"own_unaligned", {.m = 129, .n = 131, .k = 67, .a = kOddRows, .b = kStrided, .out = kOddRows}},
    {"own_zero_strides", {.dtype = kFloat32, .batch = 2, .a = kOneRow, .b = kOneBatch}},
    {"own_one_element", {.m = 1, .n = 1, .k = 1}},
    {"own_deep", {.m = 3, .n = 2, .k = 1500}},
    {"own_many_blocks", {.batch = 2, .m = 520, .n = 650, .k = 2}},
    {"own_patches_and_chunks", {.m = 1030, .n = 3, .k = 1030}},
    {"own_patches_side_by_side", {.m = 2, .n = 1160, .k = 4}},
    {"wide_bf16", {.route = kWide, .b = kCols}},
    {"wide_fp16_bias",
     {.route = kWide, .dtype = kFloat16, .batch = 2, .n = 133, .addend = kOneRow, .alpha = -3}},
    {"wide_unaligned", {.route = kWide, .a = kCols, .out = kOddRows, .addend = kCols, .beta = 0.5}},
    {"fused_forward", {.route = kFused, .k = 264, .b = kCols}},
    {"fused_dgrad", {.route = kFused, .alpha = 0.25}},
    {"fused_wgrad_odd_depth", {.route = kFused, .k = 131, .a = kCols, .addend = kRows}},
    {"fused_both_transposed", {.route = kFused, .a = kCols, .b = kCols}},
    {"fused_fp16_bias",
     {.route = kFused, .dtype = kFloat16, .m = 131, .b = kCols, .addend = kOneRow, .beta = -2}},
    {"fused_fp16_one_step", {.route = kFused, .dtype = kFloat16, .k = 16, .a = kCols}},
    {"fused_one_tile_many_steps", {.route = kFused, .m = 24, .n = 136, .k = 520}},
    {"fused_odd_tile_rows", {.route = kFused, .m = 264, .n = 520, .addend = kRows, .alpha = 2}},
    {"fused_batches", {.route = kFused, .batch = 3, .n = 72, .b = kOneBatch, .addend = kOneBatch}},
};
INSTANTIATE_TEST_SUITE_P(, Shapes, testing::ValuesIn(kCases), testing::PrintToStringParamName());

TEST_F(Sums, OneClusterTakesManyTilesThroughItsRing) {
  machine.clusters = 1;
  start();
  // With so few steps, a tile is finished at the very end of the next.
  expect_healthy(job_for({.route = kFused, .m = 8, .n = 776, .k = 136, .addend = kRows}));
  expect_healthy(job_for({.route = kFused, .m = 8, .n = 1032, .k = 8, .addend = kOneRow}));
}

TEST_F(Sums, OneWarpgroupRunsAheadFromTileToTile) {
  machine.clusters = 1;
  start();
  const Job job = job_for({.route = kFused, .m = 72, .n = 520, .k = 456, .b = kCols});
  run(job);
  EXPECT_EQ(letters(), 0);
  EXPECT_EQ(tally(Tally::kNonFinite), 0);
  const Position last{0, 71, 519};
  EXPECT_EQ(job.operands.out.bits(last), output_bits_at(job, last));
}

TEST_F(Sums, TakenBeforeTheLastRoundTheyReachEveryBlock) {
  // The workspace starts out as NaNs, so a slab that nobody summed would leave blocks unjudged.
  run(job_for({.route = kFused, .m = 2056, .n = 1032, .k = 8}));
  EXPECT_EQ(letters(), 0);
  EXPECT_EQ(tally(Tally::kNonFinite), 0);
}

class Ranges : public Sums, public testing::WithParamInterface<Route> {
 protected:
  Job job_with(double a_scale, double b_scale, Layout layout, DType dtype = kBFloat16) {
    return job_for({.route = GetParam(),
                    .dtype = dtype,
                    .m = 128,
                    .n = 128,
                    .k = 16,
                    .a = layout,
                    .b = layout,
                    .a_scale = a_scale,
                    .b_scale = b_scale});
  }
};

TEST_P(Ranges, HugeOperandsAndOutputsKeepTheirPrecision) {
  expect_healthy(job_with(3e38, 0.125, kRows));
  expect_healthy(job_with(0.125, 3e38, kRows));
}

TEST_P(Ranges, TinyOperandsAndOutputsKeepTheirPrecision) {
  expect_healthy(job_with(1e-38, 4, kCols));
  expect_healthy(job_with(1e38, 1e-39, kCols));
}

TEST_P(Ranges, TermsOfOneSignAtTheTopOfTheRangeDoNotOverflow) {
  for (const Layout layout : {kRows, kCols}) {
    const Job job = job_with(1, 1e-30, layout);
    const Matrices& a = job.operands.a;
    for_each_position(a, [&](Position at) {
      const float weight = weights_for(job.ticket.row_weights).values[at.row];
      store_value(a.address(at), a.dtype, std::copysign(format_of(a.dtype).max, weight));
    });
    expect_near(inspect(job, {}).sums.product, exact_product(job, job.operands), 0x1p-22, 1e-5);
  }
}

TEST_P(Ranges, ZerosAreQuiet) { expect_healthy(job_with(0, 1, kRows)); }

INSTANTIATE_TEST_SUITE_P(, Ranges, testing::Values(kOwn, kWide, kFused),
                         [](const auto& route) { return to_string(route.param); });

TEST_F(Sums, Fp32KeepsItsPrecisionAtBothEndsOfItsRange) {
  expect_healthy(job_for({.dtype = kFloat32, .k = 16, .a_scale = 3e38, .b_scale = 0.0625}));
  expect_healthy(job_for({.dtype = kFloat32, .k = 16, .a_scale = 1e-43, .b_scale = 1e30}));
}

TEST_F(Sums, Fp32OperandsAreShortenedButANanStaysOne) {
  Job job = job_for({.dtype = kFloat32});
  job.ticket.arithmetic.rounding = {13, 0x1000, 0};
  expect_right_sums(job, {});
  store_bits(job.operands.a.data, kFloat32, 0x7FFFFFFF);
  EXPECT_FALSE(is_finite(inspect(job, {}).sums.product.energy));
}

TEST_F(Sums, EachTermOfTheProductDriftsByItsPlaceInK) {
  // Several chunks, and a drift far above the precision of the comparison.
  Job job = job_for({.m = 16, .n = 16, .k = 1100});
  const Sum plain = inspect(job, {}).sums.product;
  job.ticket.arithmetic.truncating_step = 1;
  job.ticket.arithmetic.in_order = true;
  const Sum drifted = inspect(job, {}).sums.product;
  expect_near(drifted, exact_product(job, job.operands), 0x1p-24, 1e-5);
  EXPECT_GT(std::abs(drifted.value - plain.value), 0x1p-20 * std::sqrt(plain.energy));
}

TEST_F(Sums, AlignmentChangesNoBit) {
  Job job = job_for({});
  const BlockSums aligned = inspect(job, {}).sums;
  for (Matrices* view : {&job.operands.a, &job.operands.b, &job.operands.out}) {
    const Matrices moved = matrices(view->dtype, 1, view->rows, view->cols, kOddRows);
    backend_->copy(moved, *view, nullptr);
    *view = moved;
  }
  EXPECT_TRUE(same_bits(inspect(job, {}).sums, aligned));
}

}  // namespace
}  // namespace aegis::emulator
