#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "rig.h"
#include "sensors/product/evidence.h"
#include "verify/mailbox.h"

namespace aegis::emulator {
namespace {

constexpr int64_t kTokens = 176;
/// Ragged, with an empty group, and padding after the last.
constexpr std::array<int32_t, 3> kEnds = {133, 133, 160};
constexpr auto kGroups = static_cast<int64_t>(kEnds.size());

struct Form {
  Split split;
  Fp8 fp8;
  Scaling scaling;
  bool by_rows;
  DType dtype = DType::kBFloat16;
  int64_t depth = 144;
  /// Of the left operand. The right one has its inverse.
  double size = 1;
};

class CudaProduct : public Rig, public testing::WithParamInterface<Form> {
 protected:
  /// A right result, in fp32 if nothing is split. The padding of the output is NaN.
  ProductTicket ticket_for(const Form& form) {
    const auto extent = [&](Split split, int64_t plain) {
      return form.split == split ? kTokens : plain;
    };
    const int64_t depth = extent(Split::kDepth, form.depth);
    ProductTicket ticket;
    ProductProblem& problem = ticket.problem;
    problem.split = form.split;
    problem.groups = kGroups;
    if (form.split != Split::kNone)
      problem.ends = Matrices::dense(ends_.data(), DType::kFloat32, 1, 1, kGroups);
    problem.a = factor(form, Split::kRows, extent(Split::kRows, 24), depth);
    problem.b = factor(form, Split::kCols, extent(Split::kCols, 130), depth);
    const bool stacked = form.split == Split::kNone || form.split == Split::kDepth;
    const DType out = form.split == Split::kNone ? DType::kFloat32 : DType::kBFloat16;
    problem.out = matrices(out, stacked ? kGroups : 1, problem.a.values.rows, problem.b.values.rows,
                           Layout::kRows);
    for_each_position(problem.out, [&](Position at) {
      store_value(problem.out.address(at), out, expected(problem, at));
    });
    ticket.tolerance.relative = 1e-6;
    ticket.tolerance.stored_relative = 4 * format_of(out).unit;
    ticket.tolerance.stored_floor = 1e-30;
    ticket.col_weights = 1;
    return ticket;
  }

  void check(const ProductTicket& ticket) {
    make_cuda_product_kernels(kDevice)->check(ticket, *backend_, host_);
  }

 private:
  Factor factor(const Form& form, Split side, int64_t lines, int64_t depth) {
    const int64_t groups = form.split == side || form.split == Split::kDepth ? 1 : kGroups;
    Factor result{
        matrices(form.dtype, groups, lines, depth, form.by_rows ? Layout::kRows : Layout::kCols,
                 side == Split::kRows ? form.size : 1 / form.size),
        form.fp8, form.scaling};
    if (form.fp8 == Fp8::kNone) return result;
    // Neither format has a NaN or an infinity with these bits clear.
    for_each_position(result.values, [&](Position at) {
      *result.address(at) = static_cast<std::byte>(hash_of(side, at.batch, at.row, at.col) & 0xBF);
    });
    result.scales =
        matrices(DType::kFloat32, form.split == side ? 1 : kGroups, lines, 2, Layout::kCols);
    return result;
  }

  static double expected(const ProductProblem& problem, Position at) {
    int64_t group = at.batch;
    if (problem.split == Split::kRows || problem.split == Split::kCols) {
      const int64_t token = problem.split == Split::kRows ? at.row : at.col;
      group = std::ranges::upper_bound(kEnds, token) - kEnds.begin();
      if (group == kGroups) return NAN;
    }
    const bool ragged = problem.split == Split::kDepth;
    const int64_t first = ragged && group > 0 ? kEnds[group - 1] : 0;
    const int64_t depth = (ragged ? kEnds[group] : problem.depth()) - first;
    const Factor a = problem.a.part({group, 0, first}, problem.a.values.rows, depth);
    const Factor b = problem.b.part({group, 0, first}, problem.b.values.rows, depth);
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += a.value({0, at.row, k}) * b.value({0, at.col, k});
    return sum;
  }

  std::array<int32_t, kGroups> ends_ = kEnds;
};

TEST_P(CudaProduct, IsQuietAndThenPostsTheWrongTileWithItsEvidence) {
  const ProductTicket ticket = ticket_for(GetParam());
  const ProductProblem& problem = ticket.problem;
  check(ticket);
  ASSERT_EQ(letters(), 0);
  EXPECT_EQ(tally(Tally::kNonFinite), 0);

  const Position wrong{problem.out.batch - 1, problem.split == Split::kRows ? 150 : 5,
                       problem.split == Split::kCols ? 150 : 129};
  store_value(problem.out.address(wrong), problem.out.dtype, 1e4);
  check(ticket);
  ASSERT_EQ(letters(), 1);
  const Outbox outbox = backend_->outbox();
  const Letter& letter = outbox.memory->letters[0];
  const auto flag = Delivery{0, &letter}.body<ProductFlag>();
  EXPECT_EQ(flag.flagged_tiles, 1);
  EXPECT_EQ(flag.tile.depth.group, kGroups - 1);

  const PackedTile packed(problem, flag.tile, outbox.arena + letter.evidence_offset);
  EXPECT_EQ(packed.bytes, letter.evidence_bytes);
  const Position origin = problem.origin(flag.tile);
  EXPECT_GT(packed.parts.out.value({0, wrong.row - origin.row, wrong.col - origin.col}), 9e3);
  const ProductProblem source = problem.part(flag.tile);
  for (const Split side : {Split::kRows, Split::kCols}) {
    for_each_position(source.factor(side).values, [&](Position at) {
      ASSERT_EQ(packed.parts.factor(side).value(at), source.factor(side).value(at));
    });
  }
  if (problem.ends.present()) {
    EXPECT_EQ(packed.parts.end_of(kGroups - 1), kEnds.back());
  }

  // A replay sums the tile alone, and must get the same bits.
  ProductTicket alone = ticket;
  alone.problem = source;
  BlockSums sums;
  make_cuda_product_kernels(kDevice)->check(alone, *backend_, host_, &sums);
  EXPECT_TRUE(same_bits(sums, flag.sums));
  EXPECT_EQ(letters(), 1);
}

INSTANTIATE_TEST_SUITE_P(
    Forms, CudaProduct,
    testing::Values(Form{Split::kRows, Fp8::kNone, Scaling::kNone, true},
                    Form{Split::kRows, Fp8::kNone, Scaling::kNone, true, DType::kFloat16, 21},
                    Form{Split::kNone, Fp8::kNone, Scaling::kNone, true, DType::kFloat16, 24},
                    Form{Split::kNone, Fp8::kNone, Scaling::kNone, false, DType::kFloat32, 21},
                    Form{Split::kNone, Fp8::kNone, Scaling::kNone, true, DType::kBFloat16, 24,
                         2e38},
                    Form{Split::kCols, Fp8::kE5M2, Scaling::kLine, true},
                    Form{Split::kDepth, Fp8::kNone, Scaling::kNone, false},
                    Form{Split::kDepth, Fp8::kE4M3, Scaling::kLine, true},
                    Form{Split::kNone, Fp8::kE4M3, Scaling::k1x128, false},
                    Form{Split::kNone, Fp8::kE4M3, Scaling::k128x128, true}));

}  // namespace
}  // namespace aegis::emulator
