// Fused attention: the kernels of each instruction set, and the C++ interface.
#include "aegis/fused_attention.h"
#include "backend/cpu/scores/passes.h"
#include "fixtures.h"
#include "sensors/attention/call.h"
#include "sensors/attention/reference.h"
#include "sensors/scores/call.h"
#include "sensors/scores/lane.h"
#include "sensors/scores/reference.h"

namespace aegis::scores {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)
using testing::Matrix;

/// Two query heads for each key/value head, in a batch of one.
class Tensors {
 public:
  Tensors(DType dtype, int64_t kv_heads, int64_t queries, int64_t keys, int64_t width,
          bool causal) {
    parts_.reserve(kParts);
    for (int part = 0; part < kParts; ++part) {
      if (part == kBias) continue;
      const int64_t heads = Problem::by_key(part) ? kv_heads : 2 * kv_heads;
      const int64_t rows = Problem::by_key(part) ? keys : queries;
      const int64_t cols = part == kLse ? 1 : width;
      const DType type = part == kLse ? DType::kFloat32 : dtype;
      void* data = parts_.emplace_back(type, heads * rows, cols, part).view().data;
      call.*kMembers[part] = TensorView::dense(data, type, {1, heads, rows, cols});
    }
    call.rule.scale = 0.125;
    call.rule.right = causal ? 0 : -1;
  }

  [[nodiscard]] std::vector<uint64_t> result_bits() const {
    std::vector<uint64_t> bits;
    for (size_t index = kO - 1; index < parts_.size(); ++index) {
      const Matrices result = parts_[index].matrices();
      for_each_position(result, [&](Position at) { bits.push_back(result.bits(at)); });
    }
    return bits;
  }

  Attention call;

 private:
  std::vector<Matrix> parts_;
};

class EachInstructionSet : public ::testing::TestWithParam<Passes> {
 protected:
  std::unique_ptr<Backend> backend_ = make_cpu_backend(kArenaPage);
  std::unique_ptr<Kernels> kernels_ = make_cpu_kernels(*backend_, GetParam());
  Host host_;
  Lane lane_{*backend_, *kernels_, host_, nullptr};
};

INSTANTIATE_TEST_SUITE_P(Fused, EachInstructionSet, ::testing::ValuesIn(available_passes()),
                         [](const auto& each) { return each.param.name; });

TEST_P(EachInstructionSet, StaysWithinTheReferencesBoundsAndPassesItsChecks) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const auto& [queries, keys, width, causal] : {std::tuple{1, 1, 64, true},
                                                       {131, 131, 64, true},
                                                       {67, 133, 128, false},
                                                       {70, 5, 128, true},
                                                       {5, 70, 64, true}}) {
      const Tensors tensors(dtype, 1, queries, keys, width, causal);
      const Problem problem = call_of(tensors.call, Pass::kBackward).problem;
      Probe probe(lane_, problem, Probe::Copy::kWait);
      probe.run(lane_);
      EXPECT_EQ(probe.assessment().mismatches, 0);
      EXPECT_LT(probe.assessment().identities.worst(), 1);
      const Rounding rounding = ticket_for(tensors.call).rounding;
      EXPECT_EQ(
          compare_with_reference(problem.views(problem.group(0)), problem.rule, rounding, true)
              .total(),
          0);
    }
  }
}

TEST_P(EachInstructionSet, FingerprintsAreThoseOfTheDefinition) {
  for (const int width : {64, 128}) {
    const Tensors tensors(DType::kBFloat16, 1, 201, 201, width, true);
    Call call = call_of(tensors.call, Pass::kForward);
    call.draw.rate = 1;
    const auto words = lane_.zeros(Ledger::words(call.problem));
    lane_.forward(call, words.get());

    const GroupViews views = call.problem.views(call.problem.group(0));
    const Matrices q = views[kQ].row_band({1, kBlockQueries, 0});
    std::vector<float> scores(q.rows * 201);
    std::vector<float> memory(workspace_words(kTile, width));
    GetParam().scores(q, views[kK], scores.data(), memory.data());
    uint64_t expected = 0;
    for (int64_t row = 0; row < q.rows; ++row) {
      for (int64_t key = 0; key <= kBlockQueries + row; ++key)
        expected += add_score(0, scores[row * 201 + key], 1) * weight<Axis::kQuery>(row) *
                    weight<Axis::kKey>(key);
    }
    const Ledger ledger = Ledger::at(words.get(), call.problem);
    EXPECT_EQ(ledger.scores[3], expected);
    EXPECT_EQ(ledger.queries[3], input_fingerprint(q, kBlockQueries));
    EXPECT_EQ(ledger.keys[0], input_fingerprint(views[kK], 0));
  }
}

TEST_P(EachInstructionSet, TheDrawPicksGroupsAndChangesNoBit) {
  const Tensors tensors(DType::kBFloat16, 6, 70, 70, 64, true);
  Call call = call_of(tensors.call, Pass::kBackward);
  lane_.forward(call, nullptr);
  lane_.backward(call, nullptr);
  const auto unchecked = tensors.result_bits();

  call.draw = {3, 0.5};
  const auto ledger = lane_.zeros(Ledger::words(call.problem));
  const auto tables = lane_.zeros(table_words(call.problem));
  lane_.forward(call, ledger.get());
  lane_.backward(call, tables.get());
  EXPECT_EQ(tensors.result_bits(), unchecked);
  const Judgement judgement =
      judgement_of({call.problem, kCpuArithmetic}, call.draw, ledger.get(), tables.get());
  for (int head = 0; head < 12; ++head) {
    EXPECT_EQ(judgement.scores[head], judgement.ledger.scores[head]);
    EXPECT_EQ(judgement.scores[head] != 0, call.draw.picks(head / 2));
  }
}

class Fused : public testing::GuardTest {
 protected:
  static void train(Guard& guard, int steps, int64_t keys = 150) {
    FusedAttention attention(guard);
    const Tensors tensors(DType::kBFloat16, 1, 150, keys, 64, true);
    for (int step = 0; step < steps; ++step) {
      attention.backward(tensors.call, attention.forward(tensors.call));
      guard.step();
    }
  }
};

TEST_F(Fused, AFlippedBitIsCorruptionAtItsStep) {
  options().inject = "site=scores:backward,step=1,value=bit:0";
  Guard guard(options());
  train(guard, 3);
  ASSERT_EQ(testing::verdicts(guard), std::vector{Verdict::kCorruption});
  EXPECT_EQ(guard.findings()[0].step, 1);
}

TEST_F(Fused, AMismatchWithoutEvidenceIsOnlySuspect) {
  options().inject = "site=scores:forward,step=0,value=bit:0";
  options().arena_bytes = 64 << 10;
  Guard guard(options());
  train(guard, 1, 600);
  EXPECT_EQ(testing::verdicts(guard), std::vector{Verdict::kSuspect});
}

TEST_F(Fused, RefusesWhatTheKernelsCannotTake) {
  FusedAttention attention;
  EXPECT_THROW(attention.infer(Tensors(DType::kBFloat16, 1, 8, 8, 32, true).call),
               std::invalid_argument);
  EXPECT_THROW(attention.infer(Tensors(DType::kFloat32, 1, 8, 8, 64, true).call),
               std::invalid_argument);
  Tensors tensors(DType::kBFloat16, 1, 8, 8, 64, true);
  tensors.call.rule.left = 4;
  EXPECT_THROW(attention.infer(tensors.call), std::invalid_argument);
}

}  // namespace
}  // namespace aegis::scores
