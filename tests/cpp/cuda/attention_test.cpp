// The attention sensor's kernels on the emulated device, against the CPU's.
#include <algorithm>

#include "rig.h"
#include "sensors/attention/call.h"

namespace aegis::emulator {
namespace {

using attention::kMembers;
using attention::kParts;

class CudaAttention : public Rig {
 protected:
  /// Random tensors satisfy no identity, so every group is flagged, with scores worth comparing.
  Attention random_call(DType dtype, int64_t positions, int64_t width, Layout layout,
                        double scale = 1, int64_t heads = 4) {
    Attention call;
    for (int part = 0; part < kParts; ++part) {
      if (part == attention::kBias) continue;
      const bool lse = part == attention::kLse;
      const Matrices m =
          matrices(lse ? DType::kFloat32 : dtype, attention::Problem::by_key(part) ? 2 : heads,
                   positions, lse ? 1 : width, layout, lse ? 1 : scale);
      call.*kMembers[part] = {m.data,
                              m.dtype,
                              backend_->device(),
                              4,
                              {1, m.batch, m.rows, m.cols},
                              {0, m.batch_stride, m.row_stride, m.col_stride}};
    }
    return call;
  }

  void check(const attention::Ticket& ticket) {
    attention::make_cuda_kernels(*backend_, host_)
        ->check(ticket, {0, ticket.problem.groups()}, nullptr);
  }

  void expect_as_on_cpu(const Attention& call) {
    start(size_t{8} << 20);
    ASSERT_EQ(attention::obstacle(call), nullptr);
    const attention::Ticket ticket = attention::ticket_for(call);
    check(ticket);
    const auto cpu = make_cpu_backend(kArenaPage);
    const auto expected = score_on_cpu(ticket, {0, ticket.problem.groups()}, cpu->outbox());
    const auto worst = std::ranges::max_element(expected, {}, &attention::Scores::worst);
    ASSERT_EQ(letters(), 1);
    const Letter& letter = backend_->outbox().memory->letters[0];
    attention::Flag posted;
    memcpy(&posted, letter.body, sizeof(posted));
    EXPECT_EQ(posted.group.sequence * 2 + posted.group.kv_head, worst - expected.begin());
    for (int i = 0; i < attention::kIdentities; ++i)
      EXPECT_NEAR(1 / posted.scores.of[i], 1 / worst->of[i], 1e-4 / worst->of[i]);

    const attention::GroupViews source = ticket.problem.views(posted.group);
    attention::GroupViews copy = source;
    copy.move_to(backend_->outbox().arena + letter.evidence_offset);
    for (int part = 0; part < kParts; ++part)
      EXPECT_TRUE(!source[part].present() || same_bits(copy[part], source[part]));
    EXPECT_TRUE(gaps_intact());
  }
};

TEST_F(CudaAttention, ScoresAsTheCpuDoesInEveryTypeAndWidth) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const int64_t width : {40, 128, 192})
      expect_as_on_cpu(random_call(dtype, 19, width, Layout::kRows));
  }
}

TEST_F(CudaAttention, AddsUpSeveralSlices) {
  expect_as_on_cpu(random_call(DType::kBFloat16, 531, 16, Layout::kRows));
}

TEST_F(CudaAttention, TakesAnyNumberOfHeadsInAGroup) {
  for (const int64_t heads : {2, 6, 38}) {
    for (const int64_t width : {8, 72})
      expect_as_on_cpu(random_call(DType::kBFloat16, 29, width, Layout::kRows, 1, heads));
  }
}

TEST_F(CudaAttention, TakesAnyStridesAndRange) {
  expect_as_on_cpu(random_call(DType::kBFloat16, 19, 35, Layout::kStrided));
  expect_as_on_cpu(random_call(DType::kBFloat16, 19, 32, Layout::kRows, 1e25));
  expect_as_on_cpu(random_call(DType::kBFloat16, 19, 32, Layout::kRows, 1e-25));
}

TEST_F(CudaAttention, KeepsPackedSequencesApart) {
  Attention call = random_call(DType::kBFloat16, 300, 16, Layout::kRows);
  const int32_t starts[] = {0, 7, 7, 290};
  call.packing = {starts, starts, 3};
  expect_as_on_cpu(call);
}

TEST_F(CudaAttention, FlagsABadResultAndExcusesABadInput) {
  const Attention call = random_call(DType::kBFloat16, 19, 32, Layout::kRows);
  attention::Ticket ticket = attention::ticket_for(call);
  ticket.widening = 1e6;
  check(ticket);
  EXPECT_EQ(letters(), 0);
  store_value(call.grad_k.data, DType::kBFloat16, NAN);
  check(ticket);
  EXPECT_EQ(letters(), 1);
  store_value(call.q.data, DType::kBFloat16, INFINITY);
  check(ticket);
  EXPECT_EQ(letters(), 1);
  const auto& tallies = backend_->outbox().memory->tallies[static_cast<int>(SensorId::kAttention)];
  EXPECT_EQ(tallies[static_cast<int>(Tally::kNonFinite)], 1);
}

}  // namespace
}  // namespace aegis::emulator
