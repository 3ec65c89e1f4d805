// The fingerprints of Q and K. The loading warpgroup's spare warps take them from global memory,
// whose bandwidth the forward pass leaves idle, and wait for no other warp.
#pragma once

#include "backend/cuda/scores/scores.cuh"

namespace aegis::gpu::flash {

inline constexpr int kSpareWarps = 3;

/// A term is a product of three factors, and the first pair and the first row have a weight of 1.
template <int kWidth>
struct InputWeights {
  uint64_t rows[kTile];
  uint64_t pairs[kWidth / 2];

  /// For all threads of the CTA.
  __device__ __forceinline__ void init() {
    const auto thread = static_cast<int>(threadIdx.x);
    if (thread < kTile) {
      rows[thread] = scores::input_term(1, 0, thread);
    } else if (thread - kTile < kWidth / 2) {
      pairs[thread - kTile] = scores::input_term(1, thread - kTile, 0);
    }
  }
};

/// A lane's part of a tile's fingerprint, as if the tile were its sequence's first.
template <int kWidth>
__device__ __forceinline__ uint64_t print_rows(const uint16_t* first, int64_t stride, int rows,
                                               const InputWeights<kWidth>& weights, int lane) {
  constexpr int kLanes = kWidth / kRun;
  constexpr int kStep = kWarp / kLanes;
  constexpr int kBatch = 4;
  using Words = Run<DType::kFloat16>;
  const uint16_t* next = first + lane / kLanes * stride + lane % kLanes * kRun;
  uint64_t columns[kRun / 2] = {};
#pragma unroll 1
  for (int row = lane / kLanes; row < rows; row += kBatch * kStep) {
    Words runs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, next += kStep * stride)
      runs[i] = row + i * kStep < rows ? Words::load(next) : Words{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int pair = 0; pair < kRun / 2; ++pair)
        columns[pair] += runs[i].words[pair] * weights.rows[row + i * kStep];
    }
  }
  uint64_t total = 0;
#pragma unroll
  for (int pair = 0; pair < kRun / 2; ++pair)
    total += columns[pair] * weights.pairs[lane % kLanes * (kRun / 2) + pair];
  return total;
}

/// Tiles of Q and K alternate in the order of their schedules, so L2 often holds them.
template <int kWidth>
__device__ __forceinline__ void print_inputs(const ForwardParams& p,
                                             const InputWeights<kWidth>& weights, int spare,
                                             int lane) {
  const Problem& problem = p.call.problem;
  const scores::Ledger& ledger = p.call.ledger;
  const int units = 2 * std::max(p.schedule.turns(), p.key_schedule.turns());
#pragma unroll 1
  for (int unit = spare * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x); unit < units;
       unit += kSpareWarps * static_cast<int>(gridDim.x)) {
    const bool keys = unit % 2 != 0;
    const Schedule& schedule = keys ? p.key_schedule : p.schedule;
    if (unit / 2 >= schedule.turns()) continue;
    const Tile tile = schedule.tile(problem, unit / 2);
    if (tile.rows == 0 || !p.call.draw.picks(tile.group_index)) continue;
    const int part = keys ? attention::kK : attention::kQ;
    const uint16_t* first =
        static_cast<const uint16_t*>(problem.parts[part].data) + tile.offset(problem, part);
    const uint64_t own =
        print_rows(first, problem.parts[part].strides[2], tile.rows, weights, lane);
    const uint64_t total = sum_prints(own) * scores::span_weight<Axis::kKey>(tile.first);
    if (lane == 0)
      hopper::add_word(keys ? ledger.keys + tile.group_index : ledger.queries + tile.slot, total);
  }
}

}  // namespace aegis::gpu::flash
