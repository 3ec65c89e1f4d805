// The fused kernel's index arithmetic, against CuTe's description of the hardware.
#include "backend/cuda/matmul/fused_layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cute/tensor.hpp>
#include <set>
#include <tuple>

namespace aegis::gpu::fused {
namespace {

namespace gmma = cute::SM90::GMMA;
using cute::Int;
using Element = cute::bfloat16_t;

alignas(1024) Element shared[kTileCols * kStep];

int offset_of(const Element& element) { return 2 * static_cast<int>(&element - shared); }

/// One step of a tile of B, as (N, K).
template <bool kMnMajor>
auto stage() {
  const auto shape = cute::Shape<Int<kTileCols>, Int<kStep>>{};
  if constexpr (kMnMajor) {
    return cute::make_tensor(cute::make_smem_ptr(shared),
                             cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<Element>{}, shape,
                                                 cute::Step<cute::_2, cute::_1>{}));
  } else {
    return cute::make_tensor(cute::make_smem_ptr(shared),
                             cute::tile_to_shape(gmma::Layout_K_SW128_Atom<Element>{}, shape));
  }
}

TEST(FusedLayout, SlabsHaveCutesSwizzle) {
  for (int n = 0; n < kTileCols; ++n) {
    for (int k = 0; k < kStep; ++k) {
      ASSERT_EQ(offset_of(stage<false>()(n, k)), staged_offset(n, k));
      ASSERT_EQ(offset_of(stage<true>()(n, k)),
                n / kLine * kBoxBytes + swizzled(k, n % kLine / 8) + n % 8 * 2);
    }
  }
}

template <bool kMnMajor>
void expect_cutes_descriptors() {
  constexpr auto kMajor = kMnMajor ? gmma::Major::MN : gmma::Major::K;
  for (int slice = 0; slice < kStep / kMmaDepth; ++slice) {
    const auto part =
        cute::local_tile(stage<kMnMajor>(), cute::Shape<Int<kTileCols>, Int<kMmaDepth>>{},
                         cute::make_coord(0, slice));
    // On the host, CuTe prints that it has no shared address, and takes 0.
    testing::internal::CaptureStdout();
    cute::GmmaDescriptor wanted = gmma::make_gmma_desc<kMajor>(part);
    testing::internal::GetCapturedStdout();
    wanted.bitfield.start_address_ = (3072 + offset_of(part(0, 0))) >> 4;
    EXPECT_EQ(descriptor(3072, kMnMajor, slice), wanted.desc_);
  }
}

TEST(FusedLayout, DescriptorsAreCutes) {
  expect_cutes_descriptors<false>();
  expect_cutes_descriptors<true>();
}

TEST(FusedLayout, AccumulatorsLieWhereCuteSays) {
  for (int thread = 0; thread < kMultipliers; ++thread) {
    for (int i = 0; i < kAccumulators; ++i) {
      const int index = gmma::CLayout_64x256{}(thread % 128, i);
      ASSERT_EQ(accumulator_row(thread, i), thread / 128 * 64 + index % 64);
      ASSERT_EQ(accumulator_col(thread, i), index / 64);
    }
  }
}

void expect_each_tile_and_slab_once(const Schedule& schedule) {
  const int rows = schedule.tile_rows;
  const int cols = schedule.tile_cols;
  std::multiset<std::tuple<int, int, int>> tiles;
  std::multiset<std::tuple<char, int, int, int>> slabs;
  for (int i = 0; i < kClusterCtas * schedule.turns(); ++i) {
    const Tile tile = schedule.tile(i / kClusterCtas, i % kClusterCtas);
    ASSERT_EQ(tile.col, schedule.tile(i / kClusterCtas, 0).col);
    ASSERT_TRUE(tile.batch < schedule.batches && tile.row <= rows && tile.col < cols);
    if (tile.row < rows) tiles.emplace(tile.batch, tile.row, tile.col);
    const size_t before = slabs.size();
    for (int step = schedule.first_a_sum(tile); step < schedule.steps;
         step += schedule.summing_cols)
      slabs.emplace('a', tile.batch, tile.row, step);
    for (int slab = schedule.first_b_sum(tile); slab < kTileBlocks * schedule.steps;
         slab += schedule.summing_rows)
      slabs.emplace('b', tile.batch, tile.col, slab);
    ASSERT_TRUE(i / kClusterCtas < schedule.summing_turns || slabs.size() == before);
  }
  EXPECT_EQ(tiles.size(), schedule.batches * rows * cols);
  EXPECT_EQ(slabs.size(), schedule.batches * (rows + kTileBlocks * cols) * schedule.steps);
  EXPECT_EQ(std::ranges::adjacent_find(tiles), tiles.end());
  EXPECT_EQ(std::ranges::adjacent_find(slabs), slabs.end());
}

TEST(FusedLayout, EveryTileIsComputedOnceAndEverySlabSummedOnce) {
  for (const int rows : {1, 2, 3, 16, 17, 37, 64}) {
    for (const int cols : {1, 2, 7, 16}) {
      expect_each_tile_and_slab_once({2, rows, cols, 21});
      for (const int clusters : {1, 5, 66}) {
        Schedule schedule{2, rows, cols, 21};
        schedule.sum_early(std::min(clusters, schedule.turns()));
        expect_each_tile_and_slab_once(schedule);
        // A cluster stamps after its last summing turn, so each needs one.
        EXPECT_GE(schedule.summing_turns, std::min(clusters, schedule.turns()));
      }
    }
  }
}

TEST(FusedLayout, ALargeProductIsSummedBeforeItsLastRound) {
  Schedule schedule{1, 64, 16, 64};
  schedule.sum_early(66);
  EXPECT_EQ(schedule.summing_turns, 7 * 66);
}

}  // namespace
}  // namespace aegis::gpu::fused
