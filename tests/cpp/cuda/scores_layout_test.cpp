// What the attention kernels and their emulator assume of the hardware, against CuTe's description
// of it and the model of the tensor core's arithmetic.
#include <gtest/gtest.h>

#include <cute/tensor.hpp>
#include <set>
#include <tuple>

#include "backend/cuda/scores/instructions.cuh"
#include "backend/cuda/scores/schedule.h"
#include "sensors/matmul/tensor_core.h"

namespace aegis::gpu::flash {
namespace {

namespace gmma = cute::SM90::GMMA;
using cute::Int;
using Element = cute::bfloat16_t;

alignas(1024) Element shared[kTile * kTile];

int offset_of(const Element& element) { return 2 * static_cast<int>(&element - shared); }

/// A matrix as wgmma sees it, (MN, K): its rows run along MN, or if it is MN-major along K.
template <int kRows, int kCols, bool kMnMajor>
auto operand() {
  if constexpr (kMnMajor) {
    return cute::make_tensor(cute::make_smem_ptr(shared),
                             cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<Element>{},
                                                 cute::Shape<Int<kCols>, Int<kRows>>{},
                                                 cute::Step<cute::_2, cute::_1>{}));
  } else {
    return cute::make_tensor(cute::make_smem_ptr(shared),
                             cute::tile_to_shape(gmma::Layout_K_SW128_Atom<Element>{},
                                                 cute::Shape<Int<kRows>, Int<kCols>>{}));
  }
}

/// For products that take `kMn` of the matrix's rows, or if it is MN-major of its columns.
template <int kRows, int kCols, bool kMnMajor, int kMn>
void expect_as_in_cute() {
  const auto whole = operand<kRows, kCols, kMnMajor>();
  for (int row = 0; row < kRows; ++row) {
    for (int col = 0; col < kCols; ++col)
      ASSERT_EQ(offset_of(kMnMajor ? whole(col, row) : whole(row, col)),
                element_offset(kRows, row, col));
  }
  for (int first = 0; first < (kMnMajor ? kCols : kRows); first += kMn) {
    for (int slice = 0; slice < (kMnMajor ? kRows : kCols) / kMmaDepth; ++slice) {
      const auto part = cute::local_tile(whole, cute::Shape<Int<kMn>, Int<kMmaDepth>>{},
                                         cute::make_coord(first / kMn, slice));
      // On the host, CuTe prints that it has no shared address, and takes 0.
      testing::internal::CaptureStdout();
      auto wanted = gmma::make_gmma_desc<kMnMajor ? gmma::Major::MN : gmma::Major::K>(part);
      testing::internal::GetCapturedStdout();
      constexpr int kAddress = 190 * 1024;
      wanted.bitfield.start_address_ = (kAddress + offset_of(part(0, 0))) >> 4;
      // With one slab there is no next, and CuTe leaves the distance to it at zero.
      if (kMnMajor && kMn == kLine) wanted.bitfield.leading_byte_offset_ += kRows * kLineBytes >> 4;
      const int start = element_offset(kRows, kMnMajor ? 0 : first, kMnMajor ? first : 0);
      EXPECT_EQ(descriptor(kAddress + start, kRows, kMnMajor, slice), wanted.desc_);
    }
  }
}

TEST(ScoresLayout, KMajorOperandsAreCutes) {
  expect_as_in_cute<128, 128, false, 128>();
  expect_as_in_cute<128, 128, false, 64>();
  expect_as_in_cute<128, 64, false, 128>();
  expect_as_in_cute<128, 64, false, 64>();
  expect_as_in_cute<64, 128, false, 64>();
}

TEST(ScoresLayout, MnMajorOperandsAreCutes) {
  expect_as_in_cute<128, 128, true, 128>();
  expect_as_in_cute<128, 128, true, 64>();
  expect_as_in_cute<128, 64, true, 64>();
  expect_as_in_cute<64, 128, true, 128>();
}

TEST(ScoresLayout, RegistersLieWhereCuteSays) {
  using Atom = gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>;
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < 64; ++i) {
      const int place = accumulator_col(thread, i) * 64 + accumulator_row(thread, i);
      ASSERT_EQ(gmma::CLayout_64x128{}(thread, i), place);
      if (i >= 32) continue;
      ASSERT_EQ(cute::MMA_Traits<Atom>::CLayout{}(thread, i), place);
      if (i >= 8) continue;
      // So eight rounded accumulators are a left operand, for the kernels and for the emulator.
      ASSERT_EQ(cute::MMA_Traits<Atom>::ALayout{}(thread, i), place);
      const auto [lane, word, half] = hopper::place_in_registers(place % 16, place / 64);
      ASSERT_EQ(std::tuple(lane, word, half), std::tuple(thread % 32, i / 2, i % 2));
    }
  }
}

TEST(ScoresLayout, TransposedScoresHaveTheSameBits) {
  constexpr int kRows = 48;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    std::vector<uint16_t> bits(2 * kRows * 128);
    const Matrices both = Matrices::dense(bits.data(), dtype, 2, kRows, 128);
    for_each_position(both, [&](Position at) {
      const uint64_t hash = hash_of(at.batch, at.row, at.col);
      store_value(both.address(at), dtype,
                  std::ldexp(uniform(hash) - 0.5, static_cast<int>(hash % 28) - 20));
    });
    const Matrices q = both.part({0, 0, 0}, 1, kRows, 128);
    const Matrices k = both.part({1, 0, 0}, 1, kRows, 128);
    const std::vector<float> scores = TensorCore::hopper().multiply(q, k.transposed());
    const std::vector<float> transposed = TensorCore::hopper().multiply(k, q.transposed());
    for (int i = 0; i < kRows * kRows; ++i) {
      ASSERT_EQ(bits_as<uint32_t>(scores[i]),
                bits_as<uint32_t>(transposed[i % kRows * kRows + i / kRows]));
    }
  }
}

TEST(ScoresSchedule, HandsOutEveryRowOnce) {
  const int32_t starts[] = {5, 5, 133, 134, 134, 134, 700, 1024, 1100};
  for (const bool packed : {false, true}) {
    Problem problem;
    problem.batch = packed ? 1 : 3;
    problem.heads = 10;
    problem.kv_heads = 5;
    problem.queries = 1100;
    problem.keys = 1280;
    if (packed) problem.packing = {starts, starts, 8};
    for (const auto of : {Schedule::Of::kQueries, Schedule::Of::kKeys}) {
      const Schedule schedule(problem, of, 16);
      std::set<std::tuple<int64_t, int, int>> tiles;
      std::set<int> slots;
      int64_t rows = 0;
      for (int turn = 0; turn < schedule.turns(); ++turn) {
        const Tile tile = schedule.tile(problem, turn);
        if (tile.rows == 0) continue;
        rows += tile.rows;
        ASSERT_TRUE(tiles.emplace(tile.group.sequence, tile.head, tile.first).second);
        ASSERT_TRUE(slots.insert(tile.slot).second || schedule.by_key);
        ASSERT_LT(tile.slot, scores::Ledger::slots(problem));
      }
      EXPECT_EQ(rows, schedule.lanes * (packed ? 1095 : schedule.by_key ? 1280 : 1100));
    }
  }
}

TEST(ScoresSchedule, KeepsAllSmsBusyUnderACausalMask) {
  constexpr int kSms = 132;
  for (const int kv_heads : {1, 2, 4, 8, 32}) {
    Problem problem;
    problem.batch = 1;
    problem.heads = 32;
    problem.kv_heads = kv_heads;
    problem.queries = problem.keys = 8192;
    for (const auto of : {Schedule::Of::kQueries, Schedule::Of::kKeys}) {
      const int ways = of == Schedule::Of::kKeys ? ways_for(problem, kSms) : 1;
      const Schedule schedule(problem, of, static_cast<int>(ceil_div(kSms, ways)));
      std::vector<int> ends(kSms);
      for (int cta = 0; cta < schedule.turns() * ways; ++cta) {
        const int first = schedule.tile(problem, cta / ways).first;
        *std::ranges::min_element(ends) += schedule.by_key ? 8192 - first : first + kTile;
      }
      EXPECT_GT(std::accumulate(ends.begin(), ends.end(), 0.0),
                0.96 * kSms * std::ranges::max(ends));
    }
  }
}

}  // namespace
}  // namespace aegis::gpu::flash
