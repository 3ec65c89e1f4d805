// The fused kernel's two warps that look after operands: one loads them, and one sums them.
#pragma once

#include "backend/cuda/matmul/fused_shared.cuh"
#include "backend/cuda/matmul/strip_sum.cuh"

namespace aegis::gpu::fused {

template <bool kMnMajor, bool kForPair>
__device__ __forceinline__ void load_slab(const MappedView& view, std::byte* slab,
                                          hopper::Barrier& barrier, int batch, int mn, int k) {
#pragma unroll
  for (int box = 0; box < (kMnMajor ? 2 : 1); ++box) {
    const int x = kMnMajor ? mn + box * kLine : k;
    const int y = kMnMajor ? k : mn;
    const int z = batch * view.batch_step;
    if constexpr (kForPair) {
      hopper::load_box_for_pair(view.map, slab + box * kBoxBytes, barrier, x, y, z);
    } else {
      hopper::load_box(view.map, slab + box * kBoxBytes, barrier, x, y, z);
    }
  }
}

/// For one thread.
template <bool kAMnMajor, bool kBMnMajor>
__device__ __forceinline__ void load_operands(const Params& p, Shared& shared) {
  const int rank = hopper::rank_in_cluster();
  Cursor cursor;
  for (int turn = first_turn(); turn < p.schedule.turns(); turn += turn_stride()) {
    const Tile tile = p.schedule.tile(turn, rank);
#pragma unroll 1
    for (int step = 0; step < p.schedule.steps; ++step, cursor.advance()) {
      Step& stage = shared.stages[cursor.stage()];
      hopper::Barrier& loaded = shared.loaded[cursor.stage()];
      shared.used[cursor.stage()].wait(cursor.parity() ^ 1);
      loaded.arrive_expecting(sizeof(Step));
      load_slab<kAMnMajor, false>(p.a, stage.a, loaded, tile.batch, tile.row * kBlock,
                                  step * kStep);
      load_slab<kBMnMajor, true>(p.b, stage.b[rank], loaded, tile.batch,
                                 tile.col * kTileCols + rank * kBlock, step * kStep);
    }
  }
}

/// Each lane takes 8 of K from a quarter of the lines. `count` is even.
template <DType kType>
__device__ __forceinline__ void sum_k_major_slab(const std::byte* slab, const float* weights,
                                                 double* out, int64_t count, int lane) {
  const int run = lane % 8;
  const int quarter = lane / 8;
  float partials[kRun] = {};
#pragma unroll 8
  for (int i = 0; i < kBlock / 4; ++i) {
    const int line = quarter * (kBlock / 4) + i;
    const Run<kType> values = Run<kType>::load(slab + swizzled(line, run));
#pragma unroll
    for (int j = 0; j < kRun; ++j) partials[j] = fmaf(values[j], weights[line], partials[j]);
  }
  double sums[kRun];
#pragma unroll
  for (int j = 0; j < kRun; ++j) sums[j] = partials[j];
  fold_lanes<16, 8, kRun>(sums, lane);
  const int k = run * kRun + 2 * quarter;
  if (k < count) *reinterpret_cast<double2*>(out + k) = {sums[0] / kHeadroom, sums[1] / kHeadroom};
}

/// Each lane takes two whole lines of both boxes, in four partial sums each.
template <DType kType>
__device__ __forceinline__ void sum_mn_major_slab(const std::byte* slab, const float* weights,
                                                  double* out, int64_t count, int lane) {
  float partials[2][4] = {};
#pragma unroll 4
  for (int run = 0; run < kBlock / kRun; ++run) {
    const auto run_weights = Run<DType::kFloat32>::load(weights + run * kRun);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Run<kType> values =
          Run<kType>::load(slab + run / 8 * kBoxBytes + swizzled(lane + half * kWarp, run % 8));
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        partials[half][j % 4] = fmaf(values[j], run_weights[j], partials[half][j % 4]);
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float (&four)[4] = partials[half];
    const double sum = (double{four[0]} + four[1]) + (double{four[2]} + four[3]);
    if (lane + half * kWarp < count) out[lane + half * kWarp] = sum / kHeadroom;
  }
}

template <DType kType, bool kMnMajor>
__device__ __forceinline__ void sum_slab(const std::byte* slab, const float* weights, double* out,
                                         int64_t count, int lane) {
  if constexpr (kMnMajor) {
    sum_mn_major_slab<kType>(slab, weights, out, count, lane);
  } else {
    sum_k_major_slab<kType>(slab, weights, out, count, lane);
  }
  hopper::fence_for_copies();
}

/// For one warp. It passes through every stage, and reads those slabs that fall to its tile.
template <DType kType, bool kAMnMajor, bool kBMnMajor>
__device__ __forceinline__ void sum_operands(const Params& p, Shared& shared, int lane) {
  const Workspace& workspace = p.workspace;
  const Schedule& schedule = p.schedule;
  if (blockIdx.x == 0 && lane == 0 && workspace.present()) *workspace.counters = {};
  Cursor cursor;
  for (int turn = first_turn(); turn < schedule.turns(); turn += turn_stride()) {
    const Tile tile = schedule.tile(turn, hopper::rank_in_cluster());
    int next_a = shared.takes_sums ? schedule.first_a_sum(tile) : schedule.steps;
    int next_b = shared.takes_sums ? schedule.first_b_sum(tile) : kTileBlocks * schedule.steps;
#pragma unroll 1
    for (int step = 0; step < schedule.steps; ++step, cursor.advance()) {
      const Step& stage = shared.stages[cursor.stage()];
      const int k = step * kStep;
      shared.loaded[cursor.stage()].wait(cursor.parity());
      if (step == next_a) {
        sum_slab<kType, kAMnMajor>(stage.a, shared.scaled_row_weights,
                                   workspace.a_band(tile.batch, tile.row) + k, workspace.depth - k,
                                   lane);
        next_a += schedule.summing_cols;
      }
#pragma unroll 1
      for (; next_b < kTileBlocks * (step + 1); next_b += schedule.summing_rows) {
        const int block = next_b % kTileBlocks;
        const int band = tile.col * kTileBlocks + block;
        if (band >= workspace.block_cols) continue;
        sum_slab<kType, kBMnMajor>(stage.b[block], shared.scaled_col_weights,
                                   workspace.b_band(tile.batch, band) + k, workspace.depth - k,
                                   lane);
      }
      __syncwarp();
      release_stage(shared, cursor.stage(), lane);
    }
    const int left = schedule.summing_turns - turn;
    if (workspace.stamp != 0 && left > 0 && left <= turn_stride()) {
      __threadfence();
      __syncwarp();
      if (lane == 0)
        static_cast<volatile uint64_t*>(workspace.stamps)[blockIdx.x] = workspace.stamp;
    }
  }
}

}  // namespace aegis::gpu::fused
