// The mailbox, the adaptive tolerance, sampling and the drill's parser.
#include <gtest/gtest.h>

#include <vector>

#include "backend/backend.h"
#include "core/sites.h"
#include "inject/drill.h"
#include "verify/mailbox.h"

namespace aegis {
namespace {

TEST(Mailbox, NeverHandsOutMemoryThatIsStillInUse) {
  const auto backend = make_cpu_backend(1 << 16);
  const Outbox outbox = backend->outbox();
  Mailbox mailbox(outbox);
  std::vector<Delivery> held;
  int kept = 0;
  int lost = 0;
  for (uint64_t turn = 0; turn < 20000; ++turn) {
    if (held.empty() || hash_of(turn, 0) % 100 < (turn / 1000 % 2 == 0 ? 30 : 70)) {
      const uint64_t bytes = 1 + hash_of(turn, 1) % 9000;
      const Outbox::Claim claim = outbox.claim(SensorId::kMatmul, bytes);
      if (claim.letter == nullptr) continue;
      if (claim.evidence != nullptr) memset(claim.evidence, static_cast<uint8_t>(turn), bytes);
      ++(claim.evidence != nullptr ? kept : lost);
      ASSERT_FALSE(mailbox.take());
      Outbox::post(claim, static_cast<uint8_t>(turn));
      held.push_back(mailbox.take().value_or(Delivery{}));
      ASSERT_EQ(held.back().evidence, claim.evidence);
    } else {
      const auto chosen = held.begin() + static_cast<int64_t>(hash_of(turn, 2) % held.size());
      for (uint64_t i = 0; i < chosen->letter->evidence_bytes; ++i)
        ASSERT_EQ(chosen->evidence[i], chosen->body<std::byte>());
      mailbox.release(*chosen);
      held.erase(chosen);
    }
  }
  EXPECT_GT(kept, 100);
  EXPECT_GT(lost, 100);
  EXPECT_GT(outbox.memory->tallies[0][static_cast<int>(Tally::kDropped)], 0);
}

TEST(AdaptiveTolerance, DoublesOncePerBurstUpToACapAndHalvesWhenQuiet) {
  AdaptiveTolerance tolerance;
  tolerance.dismissed(1);
  tolerance.dismissed(1);
  EXPECT_EQ(tolerance.next(), 2);
  for (int i = 0; i < 10; ++i) tolerance.dismissed(tolerance.next());
  EXPECT_EQ(tolerance.next(), AdaptiveTolerance::kCap);
  for (int i = 0; i < AdaptiveTolerance::kFirstWindow; ++i) tolerance.next();
  EXPECT_EQ(tolerance.next(), AdaptiveTolerance::kCap / 2);
}

TEST(Drill, ReadsEveryAxisAsPeopleTypeIt) {
  const Drill drill = parse_drill(
      " site=matmul:wgrad, value = add:-0.5 "
      ",shape=stride:7,step=3,always,range=1e-3:inf,rank=2,seed=9,");
  EXPECT_EQ(std::tie(drill.site, drill.part, drill.step, drill.rank, drill.seed),
            std::tuple("matmul", "wgrad", 3, 2, 9U));
  EXPECT_EQ(std::tie(drill.fault.amount, drill.fault.extent, drill.fault.low),
            std::tuple(-0.5, 7, 1e-3));
  EXPECT_TRUE(drill.always);
}

TEST(Drill, NamesWhatIsWrong) {
  for (const auto& [spec, cause] : {std::pair{"step=1", "no site"},
                                    {"site=matmul", "when to fire"},
                                    {"site=matmul,step=-1", "step needs"},
                                    {"site=matmul,step=1,step=2", "twice"},
                                    {"site=matmul,step=1,value=bit:32", "0 to 31"},
                                    {"site=matmul,step=1,value=add:nan", "finite"},
                                    {"site=matmul,step=1,value=add:0,5", "unknown key '5'"},
                                    {"site=matmul,step=1,shape=stride:0", "1 or more"},
                                    {"site=matmul,rate=0", "above 0"},
                                    {"site=matmul,rate=1,always", "exclude"},
                                    {"site=matmul,range=2:1", "at least LO"}}) {
    try {
      parse_drill(spec);
      ADD_FAILURE() << spec;
    } catch (const std::invalid_argument& error) {
      EXPECT_PRED_FORMAT2(::testing::IsSubstring, cause, error.what());
    }
  }
}

TEST(Fault, EachShapeHitsWhatItNames) {
  Fault fault;
  fault.previous = Matrices::dense(nullptr, DType::kFloat32, 1, 256, 384);
  fault.anchor = {0, 130, 133};
  using enum Fault::Shape;
  for (const auto& [shape, extent, expected] : {std::tuple{kElement, 0, 1},
                                                {kRun4, 0, 8 * 8 * 4},
                                                {kStride, 64, 256},
                                                {kPartOfBlock, 9000, 9000},
                                                {kSm, 2, 128 * 128}}) {
    fault.shape = shape;
    fault.extent = extent;
    int hits = 0;
    for_each_position(fault.previous, [&](Position at) { hits += fault.hits(at, -1) ? 1 : 0; });
    EXPECT_EQ(hits, expected);
  }
}

}  // namespace
}  // namespace aegis
