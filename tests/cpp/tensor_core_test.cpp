// The GPU's tolerance, bound and verdicts, through a model of the tensor core's arithmetic.
#include "sensors/matmul/tensor_core.h"

#include <algorithm>
#include <functional>

#include "backend/cpu/matmul/sums.h"
#include "fixtures.h"
#include "sensors/matmul/verdict.h"

namespace aegis::testing {
namespace {

TEST(TensorCore, CutsEachProductTowardZeroOnTheGridOfTheLargest) {
  Matrix a(DType::kBFloat16, 1, 16);
  Matrix b(DType::kBFloat16, 16, 1);
  b.set([](Position /*at*/) { return 1; });
  // Hopper keeps 2^-25 of each of the seven, Ampere nothing, and fp32 then keeps 2^-23.
  a.set([](Position at) { return at.col == 0 ? 1 : at.col < 8 ? 0x1.8p-25 : 0; });
  EXPECT_EQ(TensorCore::hopper().multiply(a.matrices(), b.matrices())[0], 1 + 0x1p-23F);
  EXPECT_EQ(TensorCore::ampere().multiply(a.matrices(), b.matrices())[0], 1);
}

/// One block as a tensor core computes it.
class ModelledBlock {
 public:
  ModelledBlock(TensorCore core, Route route, int64_t depth)
      : a_(DType::kBFloat16, kBlock, depth, 1),
        b_(DType::kBFloat16, depth, kBlock, 2),
        core_(core) {
    job_.ticket.call = {.a = a_.view(), .b = b_.view(), .addend = {}, .out = out_.view()};
    job_.ticket.route = route;
    job_.ticket.arithmetic.truncating_step = core.step;
    job_.ticket.arithmetic.in_order = route == Route::kFused;
    job_.ticket.tolerance = tolerance_for(job_.ticket.call, route, job_.ticket.arithmetic, 1);
    job_.operands = operands_of(job_.ticket.call);
  }

  Matrix& a() { return a_; }
  Matrix& b() { return b_; }
  std::vector<float>& compute() {
    return accumulators_ = core_.multiply(a_.matrices(), b_.matrices());
  }

  Observation observe(uint32_t draw) {
    const Matrices accumulator =
        Matrices::dense(accumulators_.data(), DType::kFloat32, 1, kBlock, kBlock);
    out_.set([&](Position at) { return accumulator.value(at); });
    job_.ticket.row_weights = draw;
    job_.ticket.col_weights = draw + 1;
    BlockSums sums = cpu::sum_blocks(job_, cpu::available_passes().front())[0];
    for_each_position(accumulator, [&](Position at) {
      const double value = accumulator.value(at);
      sums.accumulator.value +=
          value * weights_for(draw).values[at.row] * weights_for(draw + 1).values[at.col];
      sums.accumulator.energy += value * value;
    });
    return {sums, out_.matrices(), accumulator};
  }

  /// In how many of 100 draws of the weights the block is flagged.
  int flags() {
    int count = 0;
    for (uint32_t draw = 0; draw < 100; ++draw)
      count += score(observe(2 * draw).sums, job_.ticket.tolerance) > 1 ? 1 : 0;
    return count;
  }

  /// The verdict if both replays give the same again.
  std::optional<Verdict> verdict() {
    const std::array replays = {observe(0), observe(0)};
    const Flag flag{job_.ticket, {}, replays[0].sums};
    return rule({flag, job_.operands, Reference(job_.operands, job_.ticket), replays}).verdict;
  }

 private:
  Matrix a_;
  Matrix b_;
  Matrix out_{DType::kBFloat16, kBlock, kBlock};
  TensorCore core_;
  Job job_;
  std::vector<float> accumulators_;
};

struct Setting {
  TensorCore core;
  Route route;
  int64_t depth;
  double least_fault;  ///< As a share of the output's rms.
};

class ModelledGpu : public ::testing::TestWithParam<Setting> {};

TEST_P(ModelledGpu, IsQuietWhenHealthyAndFlagsASmallFault) {
  const auto [core, route, depth, least_fault] = GetParam();
  ModelledBlock block(core, route, depth);
  std::vector<float>& accumulators = block.compute();
  EXPECT_EQ(block.flags(), 0);
  accumulators[777] += static_cast<float>(least_fault * std::sqrt(depth));
  EXPECT_EQ(block.flags(), 100);
}

INSTANTIATE_TEST_SUITE_P(
    Depths, ModelledGpu,
    ::testing::Values(Setting{TensorCore::hopper(), Route::kFused, 64, 0.002},
                      Setting{TensorCore::hopper(), Route::kFused, 1024, 0.002},
                      Setting{TensorCore::hopper(), Route::kFused, 4096, 0.002},
                      Setting{TensorCore::hopper(), Route::kFused, 16384, 0.006},
                      Setting{TensorCore::hopper(), Route::kWide, 4096, 0.008},
                      Setting{TensorCore::ampere(), Route::kWide, 1024, 0.004},
                      Setting{TensorCore::ampere(), Route::kWide, 4096, 0.015}));

TEST(ModelledGpuVerdict, APermanentFaultInsideTheBoundIsFoundByTheModel) {
  for (const Route route : {Route::kFused, Route::kWide}) {
    ModelledBlock block(TensorCore::hopper(), route, 4096);
    std::vector<float>& accumulators = block.compute();
    EXPECT_EQ(block.verdict(), std::nullopt);
    accumulators[777] += 0.004F * 64;
    EXPECT_EQ(block.verdict(), Verdict::kReproducible);
  }
}

TEST(ModelledGpuVerdict, ASplitOfKThatOnlyOneRowShowsIsDismissed) {
  constexpr int64_t kHalf = 2048;
  ModelledBlock block(TensorCore::hopper(), Route::kWide, 2 * kHalf);
  // The first element is an outlier whose terms have one sign. Other rows end before the split.
  block.a().set([&](Position at) {
    const double value = block.a().matrices().value(at);
    return at.row == 0 ? 1024 * std::abs(value) : at.col < kHalf ? value : 0;
  });
  block.b().set([&](Position at) {
    const double value = block.b().matrices().value(at);
    return at.col == 0 ? 1024 * std::abs(value) : value;
  });
  const auto half = [&](int64_t first) {
    return TensorCore::hopper().multiply(
        block.a().matrices().part({0, 0, first}, 1, kBlock, kHalf),
        block.b().matrices().part({0, first, 0}, 1, kHalf, kBlock));
  };
  std::ranges::transform(half(0), half(kHalf), block.compute().begin(), std::plus{});
  EXPECT_EQ(block.verdict(), std::nullopt);
}

TEST(ModelledGpuVerdict, TheWorstRoundOffIsDismissed) {
  // Every partial sum is large and of one sign, so every cut goes the same way.
  ModelledBlock block(TensorCore::hopper(), Route::kFused, 4096);
  block.a().set([&](Position at) { return std::abs(block.a().matrices().value(at)); });
  block.b().set([&](Position at) {
    return std::abs(block.b().matrices().value(at)) * (at.row < 2048 ? 1 : -1);
  });
  block.compute();
  EXPECT_EQ(block.verdict(), std::nullopt);
}

}  // namespace
}  // namespace aegis::testing
