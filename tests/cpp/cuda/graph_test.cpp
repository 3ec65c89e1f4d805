// Checks in CUDA graphs: captured once on the emulated device, and replayed.
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "aegis/attention.h"
#include "aegis/product.h"
#include "core/json.h"
#include "graphs/kernels.h"
#include "rig.h"
#include "sensors/attention/call.h"

namespace aegis::emulator {
namespace {

using enum Route;
using enum Verdict;
using Found = std::vector<std::pair<Verdict, int64_t>>;

class Draws : public Rig, public testing::WithParamInterface<Route> {
 protected:
  /// Captures a job in which every block is over its tolerance, so that every check posts.
  Graph capture_job(float rate) {
    job_ = job_for({.route = GetParam(), .m = 24, .n = 24, .k = 16});
    job_.ticket.tolerance.stored_relative = job_.ticket.tolerance.relative = 0;
    run(job_);
    cell() = {rate, 1, {}};
    return capture([&] {
      Job job = job_;
      job.draw = graph_kernels_->draw(0, 7, 3, nullptr);
      kernels_->run(job, nullptr);
    });
  }

  CheckCell& cell() { return graph_kernels_->cell(0); }

  Job job_;
  std::unique_ptr<GraphKernels> graph_kernels_ = make_cuda_graph_kernels(kDevice);
};

TEST_P(Draws, VaryFromReplayToReplayAndSoDoTheWeights) {
  const Graph graph = capture_job(0.5);
  for (int i = 0; i < 16; ++i) graph.replay();
  const int64_t drawn = cell().counts.drawn;
  EXPECT_TRUE(drawn > 3 && drawn < 13) << drawn;
  EXPECT_EQ(cell().counts.undrawn, 16 - drawn);
  EXPECT_GT(cell().counts.drawn_nanoseconds, 0);
  ASSERT_EQ(letters(), 1 + drawn);
  EXPECT_NE(flag(1).ticket.row_weights, flag(2).ticket.row_weights);
  job_.ticket = flag(2).ticket;
  EXPECT_TRUE(same_bits(inspect(job_, {}).sums, flag(2).sums));
}

TEST_P(Draws, FollowTheHostsStepRateAndTolerance) {
  const Graph graph = capture_job(1);
  graph.replay();
  graph_kernels_->advance(9, nullptr);
  cell().widening = 4;
  graph.replay();
  ASSERT_EQ(letters(), 3);
  EXPECT_EQ(std::pair(flag(1).ticket.step, flag(2).ticket.step), std::pair(3L, 9L));
  EXPECT_EQ(flag(2).ticket.tolerance.floor, 4 * job_.ticket.tolerance.floor);
  EXPECT_EQ(flag(2).score, score(flag(2).sums, flag(2).ticket.tolerance));
  cell().rate = 0;
  for (int i = 2; i < 10; ++i) graph.replay();
  EXPECT_EQ(cell().counts.undrawn, 2);
}

TEST_P(Draws, ThatFailStillLeaveTheOutput) {
  const Graph graph = capture_job(0);
  const Matrices& out = job_.operands.out;
  if (GetParam() != kOwn) store_value(out.data, out.dtype, NAN);
  graph.replay();
  EXPECT_EQ(letters(), 1);
  EXPECT_EQ(out.bits({}), output_bits_at(job_, {}));
}

INSTANTIATE_TEST_SUITE_P(, Draws, testing::Values(kOwn, kWide, kFused),
                         [](const auto& route) { return to_string(route.param); });

/// A whole guard on the emulated device.
class Graphs : public Rig {
 protected:
  Graphs() {
    options_.out = testing::TempDir() + "aegis-graphs-" + std::to_string(getpid());
    options_.budget.reset();
    options_.arena_bytes = 1 << 20;
    machine.clusters = 1;
  }
  ~Graphs() override {
    stop();
    std::filesystem::remove_all(options_.out);
  }

  void protect(const std::string& drill = "") {
    stop();
    options_.inject = drill;
    guard_.emplace(options_);
    matmul_.emplace(*guard_, [this](const Matmul& call) {
      if (!machine.capturing) return own_(call);
      machine.captured.launches.emplace_back([=, this] { own_(call); });
    });
  }

  void stop() {
    matmul_.reset();
    guard_.reset();
  }

  TensorView tensor(int64_t rows, int64_t cols) {
    const Matrices m = matrices(DType::kBFloat16, 1, rows, cols, Layout::kRows);
    return {m.data, m.dtype, backend_->device(), 2, {rows, cols}, {m.row_stride, m.col_stride}};
  }

  /// A call that takes this route once it has run outside a graph.
  Matmul call_for(Route route) {
    const int64_t side = route == kFused ? 216 : route == kWide ? 24 : 8;
    const int64_t depth = route == kFused ? 256 : 32;
    return {.a = tensor(side, depth),
            .b = tensor(depth, side),
            .addend = {},
            .out = tensor(side, side)};
  }

  /// Warms up for a step, and captures in the next.
  Graph graph_of(const Matmul& call) {
    (*matmul_)(call);
    guard_->step();
    return capture([&] { (*matmul_)(call); });
  }

  void replay_steps(const Graph& graph, int steps) {
    for (int i = 0; i < steps; ++i) {
      graph.replay();
      guard_->step();
    }
  }

  Json report() {
    guard_->verify();
    return Json::parse(guard_->report());
  }

  Found found() {
    guard_->verify();
    Found all;
    for (const Finding& finding : guard_->findings())
      all.emplace_back(finding.verdict, finding.step);
    return all;
  }

  static bool is_right(const Matmul& call) {
    Job job;
    job.operands = operands_of(call);
    bool right = true;
    for_each_position(job.operands.out, [&](Position at) {
      right &= job.operands.out.bits(at) == output_bits_at(job, at);
    });
    return right;
  }

  Options options_;
  std::optional<Guard> guard_;
  std::optional<MatmulSensor> matmul_;
};

TEST_F(Graphs, CountReplaysAndNotTheCapture) {
  protect();
  const Matmul call = call_for(kWide);
  const Graph graph = graph_of(call);
  EXPECT_EQ(report()["coverage"]["matmul"]["seen"], 1);
  store_value(call.a.data, call.a.dtype, 3);
  for (int i = 0; i < 4; ++i) graph.replay();
  EXPECT_EQ(report()["coverage"]["matmul"]["routes"], Json({{"wide", 5}}));
  EXPECT_TRUE(is_right(call));
  EXPECT_EQ(found(), Found{});
}

TEST_F(Graphs, StartNoTrialAndMayBeTheGuardsFirstSightOfTheDevice) {
  protect();
  const Matmul call = call_for(kWide);
  const int launches = machine.launches;
  const Graph graph = capture([&] {
    (*matmul_)(call);
    guard_->step();
  });
  EXPECT_EQ(machine.launches, launches);
  // The program's kernel, the draw, the pass and the judge.
  EXPECT_EQ(graph.launches.size(), 4);
  graph.replay();
  EXPECT_EQ(report()["coverage"]["matmul"]["routes"], Json({{"own", 1}}));
}

TEST_F(Graphs, UnderABudgetLeaveOutSmallCallsButCountThem) {
  options_.budget = 0.004;
  protect();
  const Matmul call = call_for(kOwn);
  const Graph graph = capture([&] {
    for (int i = 0; i < 3; ++i) (*matmul_)(call);
  });
  EXPECT_EQ(graph.launches.size(), 3 + 3);
  replay_steps(graph, 5);
  const Json coverage = report()["coverage"]["matmul"];
  EXPECT_EQ(coverage["seen"], 15);
  EXPECT_EQ(coverage["unchecked"]["too small to check in a CUDA graph"], 10);
}

TEST_F(Graphs, FireADrillOnceAtItsStep) {
  const std::pair<Route, const char*> drills[] = {{kOwn, "site=matmul,value=add:100"},
                                                  {kWide, "site=matmul,value=add:0.01"},
                                                  {kWide, "site=store,value=bit:16"},
                                                  {kFused, "site=store,value=bit:16"}};
  for (const auto& [route, drill] : drills) {
    protect(std::string(drill) + ",step=2");
    const Graph graph = graph_of(call_for(route));
    replay_steps(graph, 1);
    graph.replay();
    if (route != kFused) replay_steps(graph, 2);
    EXPECT_EQ(found(), (Found{{kCorruption, 2}})) << drill;
    EXPECT_EQ(report()["findings"][0]["route"], to_string(route));
    EXPECT_EQ(report()["findings"][0]["drill"], true);
    EXPECT_EQ(report()["injected"], 1);
  }
}

TEST_F(Graphs, KeepAPermanentFaultForTheVerifiersReplays) {
  protect("site=matmul,value=add:100,always,step=2");
  replay_steps(graph_of(call_for(kWide)), 2);
  EXPECT_EQ(found(), (Found{{kReproducible, 2}}));
}

TEST_F(Graphs, OutliveTheirGuardAndThenNeitherCheckNorSpoil) {
  protect("site=store,value=nan,always,step=1");
  const Matmul call = call_for(kWide);
  const Graph graph = graph_of(call);
  graph.replay();
  EXPECT_FALSE(is_right(call));
  const std::set<void*> allocations = machine.allocations;
  guard_->close();
  graph.replay();
  EXPECT_TRUE(is_right(call));
  stop();
  EXPECT_TRUE(std::ranges::includes(machine.allocations, allocations));
  store_value(call.a.data, call.a.dtype, 3);
  graph.replay();
  EXPECT_TRUE(is_right(call));
}

TEST_F(Graphs, CheckGroupedProductsAndAimOnlyAtWhatTheyWrite) {
  protect("site=matmul,value=add:100,step=2");
  const int32_t end = 3;
  const Product call{.a = {.values = tensor(200, 16), .scales = {}},
                     .b = {.values = tensor(8, 16), .scales = {}},
                     .addend = {},
                     .out = tensor(200, 8),
                     .split = Split::kRows,
                     .ends = &end};
  const ProductOperator op{"grouped", [](const Product& views) {
                             const Matrices a = as_matrices(views.a.values);
                             const Matrices b = as_matrices(views.b.values).transposed();
                             const Matrices out =
                                 as_matrices(views.out).part({}, 1, *views.ends, b.cols);
                             for_each_position(out, [&](Position at) {
                               store_value(out.address(at), out.dtype, accumulator_at(a, b, at));
                             });
                           }};
  ProductSensor sensor(*guard_);
  const Graph graph = capture([&] {
    ProductCheck check = sensor.begin({{}, call.out.device, false, 8, 1e3});
    machine.captured.launches.emplace_back([&] { op.kernel(call); });
    check.finish(op, call);
  });
  replay_steps(graph, 4);
  EXPECT_EQ(found(), (Found{{kCorruption, 2}}));
  EXPECT_EQ(report()["coverage"]["matmul"]["seen"], 4);
  EXPECT_EQ(report()["coverage"]["matmul"]["checked"], 4);
}

TEST_F(Graphs, CheckAttention) {
  protect("site=attention:dV,value=add:100,step=2");
  // With one key, P is 1: O is V, dV is dO, and the other gradients are zero.
  Attention call;
  const auto row = [&](DType dtype, int64_t width, double scale) {
    const Matrices m = matrices(dtype, 1, 1, width, Layout::kRows, scale);
    return TensorView{m.data, dtype, backend_->device(), 4, {1, 1, 1, width}, {0, 0, width, 1}};
  };
  for (int part = 0; part < attention::kParts; ++part) {
    if (part != attention::kBias) call.*attention::kMembers[part] = row(DType::kBFloat16, 16, 0);
  }
  call.lse = row(DType::kFloat32, 1, 0);
  call.grad_out = row(DType::kBFloat16, 16, 1);
  call.rule.scale = 1;
  const auto own = [](const Attention& views) {
    for (const TensorView* zero : {&views.out, &views.lse, &views.grad_q, &views.grad_k})
      std::memset(zero->data, 0, zero->span_bytes());
    std::memcpy(views.grad_v.data, views.grad_out.data, views.grad_v.span_bytes());
  };
  AttentionSensor sensor(*guard_, own);
  const Graph graph = capture([&] {
    machine.captured.launches.emplace_back([&] { own(call); });
    sensor.after_backward(call);
  });
  replay_steps(graph, 4);
  EXPECT_EQ(found(), (Found{{kCorruption, 2}}));
  EXPECT_EQ(report()["coverage"]["attention"]["checked"], 4);
}

}  // namespace
}  // namespace aegis::emulator
