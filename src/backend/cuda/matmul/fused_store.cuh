// The fused kernel's two storing warps. Each looks after one block of a tile while the multipliers
// are busy with the next: it stores the output, and completes the block's record.
#pragma once

#include "backend/cuda/matmul/fused_read_back.cuh"

namespace aegis::gpu::fused {

/// The rows are all alike, so the sum is the product of one over rows and one over columns.
template <DType kType>
__device__ __forceinline__ Sum bias_sum(const Params& p, const Shared& shared, Position start,
                                        int lane) {
  const Matrices& bias = p.addend_view;
  const auto* row = static_cast<const uint16_t*>(bias.data) + start.batch * bias.batch_stride;
  Sum rows;
  Sum cols;
#pragma unroll
  for (int first = 0; first < kBlock; first += kWarp) {
    const int i = first + lane;
    const double weight = start.row + i < bias.rows ? shared.row_weights[i] : 0;
    const uint32_t bits = start.col + i < bias.cols ? row[(start.col + i) * bias.col_stride] : 0;
    const double term = double{shared.col_weights[i]} * unpack<kType>(bits, 0);
    rows = {rows.value + weight, fma(weight, weight, rows.energy)};
    cols = {cols.value + term, fma(term, term, cols.energy)};
  }
  rows = warp_sum(rows);
  cols = warp_sum(cols);
  return {rows.value * cols.value, rows.energy * cols.energy};
}

template <DType kType>
__device__ __forceinline__ Sum addend_sum(const Params& p, const Shared& shared, Position start,
                                          int lane) {
  if (p.addend_kind == Addend::kNone) return {};
  if (p.addend_kind == Addend::kRow) return bias_sum<kType>(p, shared, start, lane);
  const Share share = read_block<kType>(p.addend_view, shared, start, lane);
  return {share.value, share.energy};
}

/// The fingerprint of the part of the staged block that lies past the output's edges.
template <DType kType>
__device__ __forceinline__ uint32_t unstored_print(const Params& p, const Shared& shared,
                                                   Position start, int lane) {
  if (inside(p, {start.batch, start.row + kBlock - 1, start.col + kBlock - 1})) return 0;
  const int col = lane % 16 * kRun;
  uint32_t print = 0;
#pragma unroll 4
  for (int row = lane / 16; row < kBlock; row += 2) {
    const auto run = Run<kType>::load(shared.staging + staged_offset(row, col));
    const bool stored = inside(p, {start.batch, start.row + row, start.col + col});
    print += stored ? 0 : print_of(run, shared.row_weights[row]);
  }
  return warp_sum(print);
}

/// Once the tile is finished.
__device__ __forceinline__ Share multipliers_total(Shared& shared, int block, uint32_t parity) {
  shared.staged[kTileBlocks - 1].wait(parity);
  Share total = {};
#pragma unroll
  for (int warp = 0; warp < kMultiplierWarps; ++warp) total += shared.shares[block][warp];
  __syncwarp();
  return total;
}

/// For one warp. Hands the staging area to the turn's first block, with the addend in place.
template <DType kType>
__device__ __forceinline__ void open_tile(const Params& p, Shared& shared, int turn, int lane) {
  if (turn >= p.schedule.turns()) return;
  const Position start = block_start(p.schedule.tile(turn, hopper::rank_in_cluster()), 0);
  if (p.addend_kind == Addend::kRow) {
    Strip<kType>(p.addend_view, {start.batch, 0, start.col + lane * kRun}, 1, 1)
        .load(0)
        .store(shared.bias + lane * kRun / 2);
  }
  __syncwarp();
  if (lane != 0) return;
  hopper::Barrier& vacant = shared.vacant[0];
  if (p.addend_kind != Addend::kMatrix) return vacant.arrive();
  vacant.arrive_expecting(sizeof(shared.staging));
  for (int slab = 0; slab < 2; ++slab) {
    hopper::load_box(p.addend.map, shared.staging + slab * kSlabBytes, vacant,
                     start.col + slab * kLine, start.row, start.batch * p.addend.batch_step);
  }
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
  if (block == 1) open_tile<kType>(p, shared, first_turn(), lane);
  uint32_t parity = 0;
  for (int turn = first_turn(); turn < p.schedule.turns(); turn += turn_stride(), parity ^= 1) {
    const Tile tile = p.schedule.tile(turn, hopper::rank_in_cluster());
    const Position start = block_start(tile, block);
    const bool summed = shared.takes_sums && inside(p, start);
    const auto record = [&]() -> BlockRecord& {
      return p.workspace
          .records[p.workspace.index_of(tile.batch, tile.row, tile.col * kTileBlocks + block)];
    };
    if (summed) {
      const Sum sum = addend_sum<kType>(p, shared, start, lane);
      if (lane == 0) record().sums.addend = sum;
    }
    __syncwarp();

    shared.staged[block].wait(parity);
    if constexpr (kDrill) drill_staged<kType>(p, shared.staging, start, lane);
    if (lane == 0) {
      for (int slab = 0; slab < 2; ++slab) {
        const Position at{start.batch, start.row, start.col + slab * kLine};
        if (!inside(p, at)) continue;
        hopper::store_box(p.out.map, shared.staging + slab * kSlabBytes, at.col, at.row, at.batch);
      }
    }
    __syncwarp();
    const uint32_t unstored = summed ? unstored_print<kType>(p, shared, start, lane) : 0;
    hopper::fence_for_copies();
    if (lane == 0) hopper::wait_for_stores();
    __syncwarp();
    if (block == 0 && lane == 0) shared.vacant[1].arrive();
    // The first block is read back while the tile is still unfinished, unless it is the last tile.
    const bool is_last = turn == last_turn(p);
    const bool reads_first = block == 0 && !is_last;
    Share computed = {};
    if (!reads_first) computed = multipliers_total(shared, block, parity);
    if (block == 1) open_tile<kType>(p, shared, turn + turn_stride(), lane);
    __syncwarp();
    if (!summed) continue;

    const Share stored = read_block_back<kType>(p, shared, start, block, is_last, lane);
    if (reads_first) computed = multipliers_total(shared, block, parity);
    if (lane == 0) {
      record().sums.accumulator = {computed.value, computed.energy};
      record().sums.stored = {stored.value, stored.energy};
      record().sm = hopper::sm_id();
      record().store_differs = stored.print != computed.print - unstored;
    }
  }
}

}  // namespace aegis::gpu::fused
