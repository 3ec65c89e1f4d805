// The fused kernel's shared memory, and the barriers by which its warps hand it over.
#pragma once

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/matmul/fused_params.h"

namespace aegis::gpu::fused {

/// Four stages leave room to stage one block of the output. So after its last step a tile takes one
/// more stage, for the other block, while the three others already hold the next tile's operands.
inline constexpr int kStages = 4;
inline constexpr int kMultiplierWarps = kMultipliers / kWarp;
/// A block is read back in this many bands of rows.
inline constexpr int kQuarters = kMultiplierWarps / kTileBlocks;

/// The addend, if that is a matrix, and then the rounded output in its place.
using Staging = std::byte[2 * kSlabBytes];

struct Step {
  std::byte a[kSlabBytes];
  std::byte b[kTileBlocks][kSlabBytes];
};

/// What the multipliers leave for the storers.
struct Handover {
  Staging second_block;
  /// A multiplier's sums over its accumulators, with column weights alone: x and y for its upper
  /// row, z and w for its lower. They are to be multiplied by its warp's scale.
  float4 partials[kTileBlocks][kMultipliers];
  float partial_scales[kTileBlocks][kMultiplierWarps];
  /// The sums of the words that it rounded, in its upper and its lower row.
  alignas(16) uint2 words[kMultipliers][kTileBlocks];
  /// The addend, if that is a row.
  alignas(16) float bias[kTileCols];
};

union Stage {
  Step step;
  Handover handover;
};
static_assert(sizeof(Stage) == sizeof(Step));

/// Of a quarter of a block, as it lies in memory.
struct ReadBack {
  double value;
  double energy;
  uint32_t print;
};

struct Shared {
  Stage stages[kStages];
  Staging first_block;

  alignas(16) float row_weights[kBlock];
  float col_weights[kBlock];
  float scaled_row_weights[kBlock];  ///< By `kHeadroom`.
  float scaled_col_weights[kBlock];
  ReadBack quarters[kTileBlocks][kQuarters];
  bool takes_sums;

  hopper::Barrier loaded[kStages];  ///< From the loaders of both CTAs, to the stage's readers.
  hopper::Barrier used[kStages];    ///< From the readers of both CTAs, to the loader.
  hopper::Barrier vacant;           ///< From the storers, to the multipliers: staging is theirs.
  hopper::Barrier staged;           ///< And back.
  /// Only for the last tile, which the multipliers read back, having nothing else to do.
  hopper::Barrier written[kTileBlocks];
  hopper::Barrier read[kTileBlocks];

  __device__ __forceinline__ std::byte* staging(int stage, int block) {
    return block == 0 ? first_block : stages[stage].handover.second_block;
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

/// A place in the ring of stages.
struct Cursor {
  uint32_t count = 0;

  [[nodiscard]] __device__ __forceinline__ int stage() const { return count % kStages; }
  [[nodiscard]] __device__ __forceinline__ uint32_t parity() const { return count / kStages % 2; }
  __device__ __forceinline__ void advance(int stages = 1) { count += stages; }
};

/// For a whole warp that has finished with a stage, on behalf of `warps`. Both CTAs' loaders write
/// to it.
__device__ __forceinline__ void release_stage(Shared& shared, int stage, int lane, int warps = 1) {
  if (lane < kClusterCtas * warps) shared.used[stage].arrive_at(lane % kClusterCtas);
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

/// For one thread. Arrives at `ready`, whose phase ends once `staging` holds the block's addend.
__device__ __forceinline__ void offer_staging(const Params& p, std::byte* staging, Position start,
                                              hopper::Barrier& ready) {
  if (p.addend_kind != Addend::kMatrix) return ready.arrive();
  ready.arrive_expecting(sizeof(Staging));
  for (int slab = 0; slab < 2; ++slab) {
    hopper::load_box(p.addend.map, staging + slab * kSlabBytes, ready, start.col + slab * kLine,
                     start.row, start.batch * p.addend.batch_step);
  }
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
