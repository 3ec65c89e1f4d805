// The fused kernel's shared memory, and the barriers by which its warps hand it over.
#pragma once

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/matmul/fused_params.h"

namespace aegis::gpu::fused {

/// Four stages leave room to stage one block of the output. The other waits in registers.
inline constexpr int kStages = 4;
inline constexpr int kMultiplierWarps = kMultipliers / kWarp;
/// A block is read back in this many bands of rows.
inline constexpr int kQuarters = kMultiplierWarps / kTileBlocks;

struct Step {
  std::byte a[kSlabBytes];
  std::byte b[kTileBlocks][kSlabBytes];
};

/// The sum and the fingerprint of a part of a block.
struct Share {
  double value;
  double energy;
  uint32_t print;

  __device__ __forceinline__ void operator+=(const Share& other) {
    value += other.value;
    energy += other.energy;
    print += other.print;
  }
};

/// One for each multiplying warp, without padding.
struct Shares {
  double values[kMultiplierWarps];
  double energies[kMultiplierWarps];
  uint32_t prints[kMultiplierWarps];

  __device__ __forceinline__ Share operator[](int i) const {
    return {values[i], energies[i], prints[i]};
  }
};

struct Shared {
  Step stages[kStages];
  /// In turn: the first block's addend, if that is a matrix; the first block; the second block.
  std::byte staging[2 * kSlabBytes];

  alignas(16) float row_weights[kBlock];
  float col_weights[kBlock];
  float scaled_row_weights[kBlock];  ///< By `kHeadroom`.
  float scaled_col_weights[kBlock];
  /// The addend, if that is a row.
  uint32_t bias[kTileCols / 2];
  /// Of each multiplying warp's accumulators, and of the words that it rounded them to. At the very
  /// end, of each quarter of a block as it lies in memory.
  Shares shares[kTileBlocks];
  bool takes_sums;

  hopper::Barrier loaded[kStages];      ///< From the loaders of both CTAs, to the stage's readers.
  hopper::Barrier used[kStages];        ///< From the readers of both CTAs, to the loader.
  hopper::Barrier vacant[kTileBlocks];  ///< To the multipliers: the block may be staged.
  hopper::Barrier staged[kTileBlocks];  ///< From them, to the storers.
  hopper::Barrier ahead;                ///< From the first multiplying warpgroup, to the second.
  /// Only for the last tile, which the multipliers read back, having nothing else to do.
  hopper::Barrier written[kTileBlocks];
  hopper::Barrier read[kTileBlocks];
};
static_assert(sizeof(Shared) <= kSharedBytes);

/// A place in the ring of stages.
struct Cursor {
  uint32_t count = 0;

  [[nodiscard]] __device__ __forceinline__ int stage() const { return count % kStages; }
  [[nodiscard]] __device__ __forceinline__ int previous_stage() const {
    return (count - 1) % kStages;
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t parity() const { return count / kStages % 2; }
  __device__ __forceinline__ void advance() { ++count; }
};

/// For a whole warp that has finished with a stage. Both CTAs' loaders write to it.
__device__ __forceinline__ void release_stage(Shared& shared, int stage, int lane) {
  if (lane < kClusterCtas) shared.used[stage].arrive_at(lane);
}

__device__ __forceinline__ int first_turn() { return blockIdx.x / kClusterCtas; }
__device__ __forceinline__ int turn_stride() { return gridDim.x / kClusterCtas; }
__device__ __forceinline__ int last_turn(const Params& p) {
  return first_turn() + (p.schedule.turns() - 1 - first_turn()) / turn_stride() * turn_stride();
}

__device__ __forceinline__ Position block_start(Tile tile, int block) {
  return {tile.batch, tile.row * kBlock, tile.col * kTileCols + block * kBlock};
}

__device__ __forceinline__ bool inside(const Params& p, Position at) {
  return at.row < p.out_view.rows && at.col < p.out_view.cols;
}

__device__ __forceinline__ bool same_block(Position a, Position b) {
  return a.batch == b.batch && a.row / kBlock == b.row / kBlock && a.col / kBlock == b.col / kBlock;
}

__device__ __forceinline__ const Fault& fault_of(const Params& p) {
  return p.armed != nullptr ? *p.armed : p.fault;
}

/// Whether the fault may hit a block that this SM computes.
__device__ __forceinline__ bool may_hit(const Fault& fault, Fault::Stage stage, Position block,
                                        int sm) {
  if (fault.stage != stage) return false;
  return fault.shape == Fault::Shape::kSm ? sm == fault.extent : same_block(fault.anchor, block);
}

}  // namespace aegis::gpu::fused
