#include "aegis/recompute.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <vector>

#include "sensors/recompute/history.h"

namespace aegis {
namespace {

using Kind = Difference::Kind;
using Rulings = std::vector<std::pair<Verdict, int64_t>>;

/// Feeds a history one pass per step.
class Passes {
 public:
  explicit Passes(bool gated = false) : history_(false, gated) {}

  Passes& conclude() {
    if (const auto ruling = history_.conclude())
      rulings_.emplace_back(ruling->verdict, ruling->step);
    return *this;
  }
  Passes& then(int count, Kind kind = Kind::kNone, const char* place = "y", uint64_t shapes = 0) {
    Difference difference;
    difference.kind = kind;
    difference.place = place;
    difference.shapes = shapes;
    for (int pass = 0; pass < count; ++pass) {
      for (const HistoryRuling& ruling : history_.observe(difference, step_++))
        rulings_.emplace_back(ruling.verdict, ruling.step);
    }
    return *this;
  }
  [[nodiscard]] Rulings rulings() const { return rulings_; }

 private:
  History history_;
  int64_t step_ = 0;
  Rulings rulings_;
};

TEST(RecomputeHistory, NeedsFiftyMatchesBeforeAndThreeAfter) {
  EXPECT_EQ(Passes().then(50).then(1, Kind::kActivation).then(3).rulings(),
            (Rulings{{Verdict::kCorruption, 50}}));
  EXPECT_EQ(Passes().then(49).then(1, Kind::kActivation).then(3).rulings(),
            (Rulings{{Verdict::kSuspect, 49}}));
  EXPECT_EQ(Passes().then(50).then(1, Kind::kActivation).then(2).rulings(), Rulings{});
}

TEST(RecomputeHistory, TheGateStopsAtOnceOnlyAfterACleanHistory) {
  const auto ruled = [](bool gated, int matches, Kind kind, uint64_t shapes = 0) {
    return Passes(gated).then(matches).then(1, kind, "y", shapes).conclude().rulings().at(0).first;
  };
  EXPECT_EQ(ruled(true, 2, Kind::kActivation), Verdict::kCorruption);
  EXPECT_EQ(ruled(true, 2, Kind::kInput), Verdict::kCorruption);
  EXPECT_EQ(ruled(false, 9, Kind::kActivation), Verdict::kSuspect);
  EXPECT_EQ(ruled(true, 1, Kind::kActivation), Verdict::kSuspect);
  EXPECT_EQ(ruled(true, 9, Kind::kStructure), Verdict::kSuspect);
  EXPECT_EQ(ruled(true, 9, Kind::kActivation, 7), Verdict::kSuspect);
  EXPECT_EQ(ruled(true, 0, Kind::kActivation), Verdict::kUnrepeatable);
}

TEST(RecomputeHistory, NeedsAMatchWithTheSameShapes) {
  EXPECT_EQ(Passes().then(50).then(1, Kind::kActivation, "y", 7).then(3).rulings(),
            (Rulings{{Verdict::kSuspect, 50}}));
}

TEST(RecomputeHistory, AQuietSpellDoesNotClearADoubtedSite) {
  Passes passes;
  passes.then(5).then(1, Kind::kActivation).then(100).then(1, Kind::kActivation).then(3);
  EXPECT_EQ(passes.rulings(), (Rulings{{Verdict::kSuspect, 5}, {Verdict::kSuspect, 106}}));
}

TEST(RecomputeHistory, RetiresASiteThatAlwaysPartsAtOnePlace) {
  EXPECT_EQ(Passes().then(99, Kind::kActivation).rulings(), (Rulings{{Verdict::kUnrepeatable, 0}}));
}

TEST(RecomputeHistory, SuspectsASiteThatPartsAtRandomPlaces) {
  EXPECT_EQ(Passes().then(4, Kind::kActivation, "x").then(4, Kind::kActivation, "y").rulings(),
            (Rulings{{Verdict::kSuspect, 0}}));
}

TEST(RecomputeHistory, AWatchedOperatorSettlesTheEarlierDifference) {
  EXPECT_EQ(Passes().then(1, Kind::kActivation).then(1, Kind::kOperator).rulings(),
            (Rulings{{Verdict::kCorruption, 0}, {Verdict::kCorruption, 1}}));
}

TEST(RecomputeSensor, PairsAProgramsOwnPasses) {
  Options options;
  options.out = ::testing::TempDir() + "aegis-recompute-" + std::to_string(getpid());
  options.budget.reset();
  Guard guard(options);
  RecomputeSensor sensor(guard);
  std::vector<float> x(100, 2.0F);
  std::vector<float> y(100);
  const auto view = [](std::vector<float>& values) {
    return TensorView::dense(values.data(), DType::kFloat32, {100});
  };
  const auto run = [&](Recording& pass, float error) {
    pass.input(view(x));
    for (size_t i = 0; i < x.size(); ++i) y[i] = x[i] * x[i];
    y[7] += error;
    pass.activation(0, "square", view(y));
    pass.finish();
  };
  for (int step = 0; step < 66; ++step) {
    Recording first = sensor.begin(guard.layer("mine"), Device{});
    run(first, 0);
    if (step == 60) x[3] = -x[3];
    Recording second = first.repeat();
    run(second, step == 55 ? 1e-6F : 0);
    guard.step();
  }
  guard.close();
  const std::vector<Finding> findings = guard.findings();
  ASSERT_EQ(findings.size(), 2U);
  EXPECT_EQ(std::tuple(findings[0].verdict, findings[0].step, findings[0].op),
            std::tuple(Verdict::kCorruption, 55, "square"));
  EXPECT_EQ(std::tuple(findings[1].verdict, findings[1].step, findings[1].op),
            std::tuple(Verdict::kCorruption, 60, "saved input 0"));
  std::filesystem::remove_all(options.out);
}

TEST(Fingerprint, RefusesMalformedViews) {
  RawTensor tensor;
  EXPECT_THROW(fingerprint(tensor), std::invalid_argument);
  tensor.data = &tensor;
  tensor.rank = RawTensor::kMaxRank + 1;
  EXPECT_THROW(fingerprint(tensor), std::invalid_argument);
}

}  // namespace
}  // namespace aegis
