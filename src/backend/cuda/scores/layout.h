// Where things are in the attention kernels' shared memory and workspace.
#pragma once

#include "backend/cuda/matmul/fused_layout.h"
#include "sensors/scores/fingerprint.h"

namespace aegis::gpu::flash {

using fused::accumulator_col;
using fused::accumulator_row;
using fused::kLine;
using fused::kLineBytes;
using fused::kMmaDepth;

/// A CTA owns a tile of this many queries in the forward pass, and keys in the backward pass. Each
/// of its two computing warpgroups owns half of them.
inline constexpr int kTile = scores::kBlockQueries;
inline constexpr int kComputeWarps = 8;
inline constexpr int kComputeThreads = 32 * kComputeWarps;
inline constexpr int kCtaThreads = 128 + kComputeThreads;
inline constexpr int kWarpRows = kTile / kComputeWarps;
inline constexpr int kWarpgroupRows = kTile / 2;

/// The queries in one step of the backward pass, whose dQ is 64 by 64 for each warpgroup.
AEGIS_HD constexpr int step_queries(int width) { return width == 64 ? 128 : 64; }

/// A matrix in shared memory is a row of slabs, each with 64 columns of all its rows.
AEGIS_HD constexpr int element_offset(int rows, int row, int col) {
  return col / kLine * rows * kLineBytes + fused::swizzled(row, col % kLine / 8) + col % 8 * 2;
}

/// The wgmma descriptor of such a matrix's `slice`th 16 columns or, if it is MN-major, 16 rows.
AEGIS_HD constexpr uint64_t descriptor(uint32_t address, int rows, bool mn_major, int slice) {
  constexpr uint64_t kEightLines = 8 * kLineBytes >> 4;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t next_slab = mn_major ? rows * kLineBytes >> 4 : 1;
  const int first = slice * kMmaDepth;
  const uint32_t advance = mn_major ? first * kLineBytes : element_offset(rows, 0, first);
  const uint32_t low = ((address & 0x3FFFF) >> 4) + (next_slab << 16) + (advance >> 4);
  return low | kEightLines << 32 | kSwizzle128 << 62;
}

/// What the backward pass needs of each query.
enum Statistic : uint8_t {
  kMinusLse,  ///< In base 2.
  kDot,       ///< The sum over channels of dO O.
  kStatistics
};

/// In this order, the four of every 16 queries that a thread meets are one vector.
AEGIS_HD constexpr int statistic_index(int query, Statistic statistic) {
  return (query / 16 * kStatistics + statistic) * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 +
         query % 2;
}

/// dQ is summed in the order in which warps hold it: pieces of 16 queries by 64 channels, in which
/// each lane has every 32nd vector of four accumulators.
inline constexpr int kPieceFloats = kWarpRows * kLine;

AEGIS_HD constexpr int grad_q_index(int width, int query, int channel) {
  const int piece = (query / 64 * (width / kLine) + channel / kLine) * 4 + query % 64 / kWarpRows;
  const int vector = channel % kLine / 8 * 32 + query % 8 * 4 + channel % 8 / 2;
  return piece * kPieceFloats + vector * 4 + query % 16 / 8 * 2 + channel % 2;
}

}  // namespace aegis::gpu::flash
