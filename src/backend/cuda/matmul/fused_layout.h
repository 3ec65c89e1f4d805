// Where things are in the fused kernel: tiles in the output, elements in shared memory and in
// registers, and who sums what.
#pragma once

#include "core/matrices.h"

namespace aegis::gpu::fused {

/// A CTA computes a tile of two blocks side by side, in steps of 64 along K. The two CTAs of a
/// cluster take tiles one above the other, and each loads half of B for both.
inline constexpr int kTileBlocks = 2;
inline constexpr int kTileCols = kTileBlocks * kBlock;
inline constexpr int kStep = 64;
inline constexpr int kMmaDepth = 16;
inline constexpr int kClusterCtas = 2;

/// Shared memory holds lines of 64 elements. A slab is one step of one band of an operand: 128
/// lines along K or, if the operand is MN-major, two boxes of 64 lines across K. A block of the
/// output is staged as two slabs, each with 64 of its columns.
inline constexpr int kLine = 64;
inline constexpr int kLineBytes = 2 * kLine;
inline constexpr int kBoxBytes = kLine * kLineBytes;
inline constexpr int kSlabBytes = kBlock * kLineBytes;

/// The byte offset of the `run`th 16 bytes of a line, under the 128-byte swizzle.
AEGIS_HD constexpr int swizzled(int line, int run) {
  return line * kLineBytes + ((run ^ (line & 7)) << 4);
}

/// The byte offset of an element of the staged block or tile.
AEGIS_HD constexpr int staged_offset(int row, int col) {
  return col / kLine * kSlabBytes + swizzled(row, col % kLine / 8) + col % 8 * 2;
}

/// The wgmma descriptor of the `slice`th 16 of K, for consecutive slabs at a shared address.
AEGIS_HD constexpr uint64_t descriptor(uint32_t address, bool mn_major, int slice) {
  constexpr uint64_t kEightLines = 8 * kLineBytes >> 4;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t next_box = mn_major ? kBoxBytes >> 4 : 1;
  const uint32_t advance = slice * (mn_major ? kMmaDepth * kLineBytes : kMmaDepth * 2) >> 4;
  const uint32_t low = ((address & 0x3FFFF) >> 4 | next_box << 16) + advance;
  return low | kEightLines << 32 | kSwizzle128 << 62;
}

/// Each of the 256 multiplying threads holds 128 accumulators, half of them in each block.
inline constexpr int kMultipliers = 256;
inline constexpr int kAccumulators = 128;

AEGIS_HD constexpr int accumulator_row(int thread, int index) {
  return thread / 32 * 16 + thread % 32 / 4 + index / 2 % 2 * 8;
}
AEGIS_HD constexpr int accumulator_col(int thread, int index) {
  return index / 4 * 8 + thread % 4 * 2 + index % 2;
}

struct Tile {
  int batch;
  int row;  ///< In tiles. It lies past the output for one CTA if their number is odd.
  int col;
};

/// Clusters take turns, each of which is a pair of tiles.
struct Schedule {
  /// Turns go down a group of this many pairs before they move right, so that the tiles in flight
  /// form a rough square, whose operands are shared through L2.
  static constexpr int kGroup = 8;

  /// The operand sums are shared among at least this many columns of tiles, where there are so
  /// many.
  static constexpr int kLeastSummingCols = 4;

  int batches;
  int tile_rows;
  int tile_cols;
  int steps;
  /// Only tiles in so many leading rows sum B, and only those in so many leading columns sum A.
  int summing_rows = tile_rows;
  int summing_cols = tile_cols;
  int summing_turns = turns();  ///< No later turn sums anything.

  [[nodiscard]] AEGIS_HD int pair_rows() const { return (tile_rows + 1) / kClusterCtas; }
  [[nodiscard]] AEGIS_HD int turns() const { return batches * pair_rows() * tile_cols; }

  [[nodiscard]] AEGIS_HD Tile tile(int turn, int rank) const {
    const int per_batch = pair_rows() * tile_cols;
    const int top = turn % per_batch / (kGroup * tile_cols) * kGroup;
    const int height = pair_rows() - top < kGroup ? pair_rows() - top : kGroup;
    const int within = turn % per_batch - top * tile_cols;
    return {turn / per_batch, (top + within % height) * kClusterCtas + rank, within / height};
  }

  /// Takes the operand sums before the last round of turns, if the earlier ones load every slab.
  /// The judge can then multiply them on the SMs for which that round has no tile.
  AEGIS_HD void sum_early(int clusters) {
    const int last_round = (turns() - 1) % clusters + 1;
    const int top = (pair_rows() - 1) / kGroup * kGroup;
    const int cols = tile_cols - static_cast<int>(ceil_div(last_round, pair_rows() - top));
    if (top == 0 || cols < kLeastSummingCols) return;
    summing_rows = kClusterCtas * top;
    summing_cols = cols;
    summing_turns = turns() - last_round;
  }

  /// The tiles of a row load the same slabs of A, so they sum them in turn. A tile takes that of
  /// this step, and of every `summing_cols`th after it.
  [[nodiscard]] AEGIS_HD int first_a_sum(Tile tile) const {
    return tile.row < tile_rows && tile.col < summing_cols ? tile.col : steps;
  }
  /// Likewise for B, whose slabs are numbered two to a step, and `summing_rows`.
  [[nodiscard]] AEGIS_HD int first_b_sum(Tile tile) const {
    return tile.row < summing_rows ? tile.row : kTileBlocks * steps;
  }
};

}  // namespace aegis::gpu::fused
