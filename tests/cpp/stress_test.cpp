// A guard under more faults, threads and writes than it has room for.
#include <sys/resource.h>

#include <csignal>
#include <latch>
#include <thread>

#include "aegis/report.h"
#include "core/session.h"
#include "core/text.h"
#include "fixtures.h"

namespace aegis::testing::stress {
namespace {

/// A product whose kernel goes wrong once when it is told to.
class Product {
 public:
  explicit Product(int64_t depth = 16)
      : a_(DType::kFloat32, 8, depth, 1), b_(DType::kFloat32, depth, 8, 2) {}

  static void kernel(const Matmul& call) {
    multiply(call);
    if (call.out.data == spoilt_) *static_cast<float*>(call.out.data) += 64;
  }

  void run(MatmulSensor& sensor, bool wrong, Where where = {}) {
    spoilt_ = wrong ? out_.view().data : nullptr;
    sensor({.a = a_.view(), .b = b_.view(), .addend = {}, .out = out_.view()}, where);
    spoilt_ = nullptr;
  }

 private:
  static inline thread_local void* spoilt_ = nullptr;

  Matrix a_;
  Matrix b_;
  Matrix out_{DType::kFloat32, 8, 8};
};

/// No file of this process can grow beyond `bytes` during its lifetime.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

class Stress : public GuardTest {
 protected:
  /// Every flag ends as a finding or in one of these counts.
  int64_t flags_accounted_for(const Json& report) {
    EXPECT_EQ(report["dismissed"], 0);
    return std::ssize(report["findings"]) + report["unlisted"].get<int64_t>() +
           report["unsettled"].get<int64_t>() +
           report["coverage"]["matmul"]["dropped_flags"].get<int64_t>();
  }

  Json stored_report() { return Json::parse(read_report(options().out)); }
};

TEST_F(Stress, AFaultInEveryOperationIsFoundOrCounted) {
  constexpr int kCalls = 400;
  Guard guard(options());
  MatmulSensor sensor(guard, Product::kernel);
  Product product;
  for (int call = 0; call < kCalls; ++call) product.run(sensor, true);
  guard.close();
  EXPECT_TRUE(guard.must_stop());
  EXPECT_EQ(flags_accounted_for(stored_report()), kCalls);
}

TEST_F(Stress, AStepThatRestsDoesNotTakeAPeersStopForNoticed) {
  options().budget = 1e-9;
  options().on_sdc = OnSdc::kStop;
  Guard guard(options());
  Session& session = *guard.session();
  ASSERT_TRUE(session.enter(Pass::kForward));
  while (!session.rests({})) {
    session.governor().charge(Cost::kHooks, 1e-3);
    guard.step();
  }
  session.stop_for_peer();
  EXPECT_FALSE(session.rests({}));
  EXPECT_FALSE(session.stop_was_noticed());
}

TEST_F(Stress, AFullArenaLosesNoFlagAndEmptiesAgain) {
  options().arena_bytes = 64 << 10;
  Guard guard(options());
  MatmulSensor sensor(guard, Product::kernel);
  Product product(512);
  for (int call = 0; call < 20; ++call) product.run(sensor, true);
  guard.verify();
  guard.step();
  product.run(sensor, true);
  guard.close();
  EXPECT_EQ(guard.findings().back().verdict, Verdict::kCorruption);
  EXPECT_EQ(guard.findings().back().step, 1);
  EXPECT_EQ(flags_accounted_for(stored_report()), 21);
}

TEST_F(Stress, FindingsOutlastAFullDisk) {
  Guard guard(options());
  MatmulSensor sensor(guard, Product::kernel);
  Product product;
  const auto fail_once = [&] {
    product.run(sensor, true);
    guard.verify();
    guard.step();
  };
  {
    const FullDisk full(100);
    fail_once();
    fail_once();
    EXPECT_TRUE(guard.must_stop());
  }
  fail_once();
  guard.close();
  const Json report = stored_report();
  EXPECT_EQ(report["findings"].size(), 3);
  EXPECT_EQ(report["problems"], Json::array());
  EXPECT_EQ(report["warnings"].size(), 1);
}

class ManyThreads : public Stress, public ::testing::WithParamInterface<std::optional<double>> {
 protected:
  static constexpr int kThreads = 6;
  static constexpr int kCalls = 60;

  /// Each thread computes, and makes every other call that a guard takes.
  Json run(bool with_faults) {
    options().budget = GetParam();
    Guard guard(options());
    MatmulSensor sensor(guard, Product::kernel);
    std::latch start(kThreads);
    std::vector<std::jthread> threads(kThreads);
    for (int index = 0; std::jthread& thread : threads) {
      thread = std::jthread([&, index = index++] {
        Product product(16 + index % 3);
        start.arrive_and_wait();
        for (int call = 0; call < kCalls; ++call) {
          const Where where{guard.layer(concat("layer ", call % 5)), Pass::kBackward};
          product.run(sensor, with_faults && call % 10 == 9, where);
          if (call % kThreads == index) guard.step();
          if (call % 7 == 0) guard.bubble();
          if (call % 25 == 0) guard.verify();
          if (call % 20 == index) std::ignore = guard.report();
        }
      });
    }
    threads.clear();
    guard.close();
    EXPECT_EQ(guard.steps(), kCalls);
    Json report = stored_report();
    EXPECT_EQ(report["coverage"]["matmul"]["seen"], kThreads * kCalls);
    EXPECT_EQ(report["warnings"], Json::object());
    return report;
  }
};

INSTANTIATE_TEST_SUITE_P(Stress, ManyThreads, ::testing::Values(std::nullopt, 0.2),
                         [](const auto& each) { return each.param ? "Sampled" : "Full"; });

TEST_P(ManyThreads, StayQuietWhenHealthy) { EXPECT_EQ(flags_accounted_for(run(false)), 0); }

TEST_P(ManyThreads, LoseNoFlag) {
  const int64_t flags = flags_accounted_for(run(true));
  const int64_t faults = kThreads * kCalls / 10;
  EXPECT_TRUE(GetParam() ? flags <= faults : flags == faults) << flags;
}

TEST_F(Stress, AGuardMayCloseUnderThreadsThatStillCompute) {
  for (int round = 0; round < 5; ++round) {
    Guard guard(options());
    MatmulSensor sensor(guard, Product::kernel);
    std::latch under_way(3);
    std::vector<std::jthread> threads(3);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&](const std::stop_token& stop) {
        Product product;
        product.run(sensor, false);
        under_way.count_down();
        while (!stop.stop_requested()) {
          product.run(sensor, false);
          guard.step();
        }
      });
    }
    under_way.wait();
    guard.close();
    EXPECT_TRUE(guard.findings().empty());
  }
}

}  // namespace
}  // namespace aegis::testing::stress
