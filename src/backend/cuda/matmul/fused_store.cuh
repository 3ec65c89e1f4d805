// The fused kernel's two storing warps. Each looks after one block of a tile while the multipliers
// are busy with the next: it stores the output, and completes the block's record.
#pragma once

#include "backend/cuda/matmul/fused_read_back.cuh"

namespace aegis::gpu::fused {

/// Each lane takes eight columns of the upper or the lower 64 rows.
template <DType kType>
__device__ __forceinline__ Sum addend_sum(const Params& p, const Shared& shared, Position start,
                                          int lane) {
  constexpr int kLines = kBlock / 2;
  const int row = lane / 16 * kLines;
  const int col = lane % 16 * kRun;
  const Strip<kType> strip(p.addend_view, {start.batch, start.row + row, start.col + col}, 1,
                           kLines);
  return warp_sum(
      strip_sum<kType, kLines>(strip, {shared.row_weights + row, 1, shared.col_weights + col}));
}

/// The fingerprint of what the multipliers rounded, less the part that lies past the output's
/// edges.
template <DType kType>
__device__ __forceinline__ uint32_t rounded_print(const Params& p, Shared& shared, int stage,
                                                  int block, Position start, int lane) {
  uint32_t print = 0;
#pragma unroll
  for (int thread = lane; thread < kMultipliers; thread += kWarp) {
    const uint2 words = shared.stages[stage].handover.words[thread][block];
    print += print_of(words.x, shared.row_weights[accumulator_row(thread, 0)]) +
             print_of(words.y, shared.row_weights[accumulator_row(thread, 2)]);
  }
  if (!inside(p, {start.batch, start.row + kBlock - 1, start.col + kBlock - 1})) {
    const int col = lane % 16 * kRun;
#pragma unroll 4
    for (int row = lane / 16; row < kBlock; row += 2) {
      const auto run = Run<kType>::load(shared.staging(stage, block) + staged_offset(row, col));
      const bool stored = inside(p, {start.batch, start.row + row, start.col + col});
      print -= stored ? 0 : print_of(run, shared.row_weights[row]);
    }
  }
  return warp_sum(print);
}

__device__ __forceinline__ Sum accumulator_sum(const Shared& shared, const Handover& handover,
                                               int block, int lane) {
  Sum sum;
#pragma unroll 2
  for (int thread = lane; thread < kMultipliers; thread += kWarp) {
    const float4 partials = handover.partials[block][thread];
    const float scale = handover.partial_scales[block][thread / kWarp];
    const double upper = scale * shared.row_weights[accumulator_row(thread, 0)];
    const double lower = scale * shared.row_weights[accumulator_row(thread, 2)];
    const double terms[] = {upper * partials.x, upper * partials.y, lower * partials.z,
                            lower * partials.w};
#pragma unroll
    for (const double term : terms) {
      sum.value += term;
      sum.energy = fma(term, term, sum.energy);
    }
  }
  return warp_sum(sum);
}

template <DType kType>
__device__ __forceinline__ void drill_staged(const Params& p, std::byte* staged, Position start,
                                             int lane) {
  const int sm = hopper::sm_id();
  const Fault& fault = fault_of(p);
  if (may_hit(fault, Fault::Stage::kStore, start, sm)) {
#pragma unroll 1
    for (int i = lane; i < kBlock * kBlock; i += kWarp) {
      const Position at{start.batch, start.row + i / kBlock, start.col + i % kBlock};
      if (!inside(p, at) || !fault.hits(at, sm)) continue;
      std::byte* element = staged + staged_offset(i / kBlock, i % kBlock);
      store_value(element, kType, fault.apply(load_value(element, kType), kType, at, sm));
    }
  }
  hopper::fence_for_copies();
  __syncwarp();
}

/// For one warp.
template <DType kType, bool kDrill>
__device__ __forceinline__ void store_blocks(const Params& p, Shared& shared, int block, int lane) {
  Cursor cursor;
  uint32_t parity = 0;
  for (int turn = first_turn(); turn < p.schedule.turns(); turn += turn_stride(), parity ^= 1) {
    const Tile tile = p.schedule.tile(turn, hopper::rank_in_cluster());
    const Position start = block_start(tile, block);
    const bool summed = shared.takes_sums && inside(p, start);
    cursor.advance(p.schedule.steps);
    const int stage = cursor.stage();
    cursor.advance();
    std::byte* staged = shared.staging(stage, block);
    // The loader offers the second block's staging.
    if (lane == 0)
      block == 0 ? offer_staging(p, staged, start, shared.vacant) : shared.vacant.arrive();
    __syncwarp();

    BlockSums sums;
    if (summed && p.addend_kind != Addend::kNone)
      sums.addend = addend_sum<kType>(p, shared, start, lane);
    shared.staged.wait(parity);
    if constexpr (kDrill) drill_staged<kType>(p, staged, start, lane);
    if (lane == 0) {
      for (int slab = 0; slab < 2; ++slab) {
        const Position at{start.batch, start.row, start.col + slab * kLine};
        if (!inside(p, at)) continue;
        hopper::store_box(p.out.map, staged + slab * kSlabBytes, at.col, at.row, at.batch);
      }
    }
    __syncwarp();
    uint32_t print = 0;
    if (summed) {
      sums.accumulator = accumulator_sum(shared, shared.stages[stage].handover, block, lane);
      print = rounded_print<kType>(p, shared, stage, block, start, lane);
    }
    hopper::fence_for_copies();
    if (lane == 0) hopper::wait_for_stores();
    __syncwarp();
    // The multipliers leave the release of this stage to the two storers.
    release_stage(shared, stage, lane, kMultiplierWarps / kTileBlocks);
    if (!summed) continue;

    sums.stored =
        read_block_back<kType>(p, shared, start, block, turn == last_turn(p), lane, print);
    if (lane == 0) {
      p.workspace.record(tile.batch, tile.row, tile.col * kTileBlocks + block) = {
          sums, 0, hopper::sm_id(), print != 0, 0};
    }
  }
}

}  // namespace aegis::gpu::fused
