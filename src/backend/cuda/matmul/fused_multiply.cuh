// The fused kernel's two multiplying warpgroups. One runs a little ahead of the other, so that each
// has the tensor cores while the other rounds. The rest of a tile's epilogue waits in registers,
// and is done while the next tile's products run.
#pragma once

#include "backend/cuda/matmul/fused_shared.cuh"
#include "backend/cuda/matmul/strip_sum.cuh"

namespace aegis::gpu::fused {

using Accumulators = float[kAccumulators];
inline constexpr int kPerBlock = kAccumulators / kTileBlocks;

/// The step of the next tile at which a warpgroup finishes a tile. By then the first block has left
/// the staging area, and the warpgroups differ so that one of them keeps the tensor cores busy.
inline constexpr int kFinishingStep = 3;
inline constexpr int kFinishingGap = 2;
/// The second warpgroup starts a tile's last steps, so many, once the first has started them all.
inline constexpr int kLag = 1;
/// With fewer steps, the first warpgroup could get a whole tile ahead, and miss a barrier's phase.
inline constexpr int kLeastStepsForLag = 2 * kStages;

/// One accumulator runs over all of K in order, as in cuBLAS. ptxas serialises wgmma if this loop
/// is unrolled, or if it might not run at all. Calls `meanwhile` once, with products in flight.
template <DType kType, bool kAMnMajor, bool kBMnMajor, typename Meanwhile>
__device__ __forceinline__ void multiply_tile(Accumulators& accumulators, const Params& p,
                                              Shared& shared, Cursor& cursor, uint32_t parity,
                                              int warpgroup, int lane, Meanwhile meanwhile) {
  const int steps = p.schedule.steps;
  const int pause = static_cast<int>(least(kFinishingStep + warpgroup * kFinishingGap, steps - 1));
  const bool lags = steps >= kLeastStepsForLag;
  const int yielding = lags && warpgroup == 1 ? steps - kLag : -1;
  int step = 0;
#pragma unroll 1
  do {
    const Step& stage = shared.stages[cursor.stage()];
    // In either layout, the lower 64 rows of A are the second half of the slab.
    const uint32_t a = hopper::shared_address(stage.a) + warpgroup * kBoxBytes;
    const uint32_t b = hopper::shared_address(stage.b);
    if (step == yielding) shared.ahead.wait_unwatched(parity);
    shared.loaded[cursor.stage()].wait_unwatched(cursor.parity());
    hopper::begin_mmas();
#pragma unroll
    for (int slice = 0; slice < kStep / kMmaDepth; ++slice) {
      hopper::mma<kType, kAMnMajor, kBMnMajor>(accumulators, descriptor(a, kAMnMajor, slice),
                                               descriptor(b, kBMnMajor, slice),
                                               step > 0 || slice > 0);
    }
    hopper::commit_mmas();
    hopper::wait_for_mmas<1>();
    if (step > 0) release_stage(shared, cursor.previous_stage(), lane);
    if (step == pause) meanwhile();
    cursor.advance();
  } while (++step < steps);
  if (lags && warpgroup == 0 && lane == 0) shared.ahead.arrive();
  hopper::wait_for_mmas<0>();
  hopper::pin(accumulators);
  release_stage(shared, cursor.previous_stage(), lane);
}

/// What a thread keeps of one block until the tile is finished.
struct Partials {
  /// Sums over its accumulators, with column weights alone: x and y for its upper row, z and w for
  /// its lower. They are to be multiplied by `scale`.
  float4 sums;
  float scale;
};

/// A thread's 64 elements of a block, in pairs. Even words lie in its upper row.
using Words = uint32_t[kPerBlock / 2];

/// What a thread keeps of a tile.
struct Unfinished {
  Partials partials[kTileBlocks];
  uint32_t first_print;
  Words second_block;
};

/// Four sums of 16 terms. With several per row, their squares estimate the block's energy well.
__device__ __forceinline__ float4 partials_of(const Accumulators& accumulators, int block,
                                              const float* col_weights, int thread) {
  float sums[2][2] = {};
#pragma unroll
  for (int i = 0; i < kPerBlock; i += 4) {
    const float2 weights =
        *reinterpret_cast<const float2*>(col_weights + accumulator_col(thread, i));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = block * kPerBlock + i + 2 * row;
      float& sum = sums[row][i / 4 % 2];
      sum = fmaf(accumulators[index + 1], weights.y, fmaf(accumulators[index], weights.x, sum));
    }
  }
  return {sums[0][0], sums[0][1], sums[1][0], sums[1][1]};
}

__device__ __forceinline__ void take_partials(const Accumulators& accumulators,
                                              const Shared& shared, Unfinished& tile, int thread) {
#pragma unroll
  for (int block = 0; block < kTileBlocks; ++block)
    tile.partials[block] = {partials_of(accumulators, block, shared.col_weights, thread), 1};
#pragma unroll
  for (int block = 0; block < kTileBlocks; ++block) {
    // Headroom from the start would cost precision near 1e-38, so it is taken only on overflow.
    const float4 sums = tile.partials[block].sums;
    if (fabsf((sums.x + sums.y) + (sums.z + sums.w)) < INFINITY) continue;
    tile.partials[block] = {partials_of(accumulators, block, shared.scaled_col_weights, thread),
                            1 / kHeadroom};
  }
}

__device__ __forceinline__ Sum sum_of(Partials partials, const Shared& shared, int thread) {
  const double upper = partials.scale * shared.row_weights[accumulator_row(thread, 0)];
  const double lower = partials.scale * shared.row_weights[accumulator_row(thread, 2)];
  const float4 sums = partials.sums;
  const double terms[] = {upper * sums.x, upper * sums.y, lower * sums.z, lower * sums.w};
  Sum sum;
#pragma unroll
  for (const double term : terms) {
    sum.value += term;
    sum.energy = fma(term, term, sum.energy);
  }
  return sum;
}

__device__ __forceinline__ uint32_t print_of_words(const Words& words, const Shared& shared,
                                                   int thread) {
  uint32_t rows[2] = {};
#pragma unroll
  for (int i = 0; i < kPerBlock / 2; ++i) rows[i % 2] += words[i];
  return print_of(rows[0], shared.row_weights[accumulator_row(thread, 0)]) +
         print_of(rows[1], shared.row_weights[accumulator_row(thread, 2)]);
}

/// Four words per lane are 16 x 16 elements per warp, which is one `stmatrix`. Calls
/// `move(address, four_words)` for each.
template <typename Move>
__device__ __forceinline__ void for_each_fragment(Words& words, Shared& shared, int thread,
                                                  Move move) {
  const int row = thread / kWarp * 16 + thread % 16;
  const int run = thread % kWarp / 16;
#pragma unroll
  for (int col = 0; col < kBlock; col += 16) {
    move(shared.staging + col / kLine * kSlabBytes + swizzled(row, col % kLine / kRun + run),
         reinterpret_cast<uint32_t (&)[4]>(words[col / 4]));
  }
}

/// For a whole warp, once the staging area is vacant.
__device__ __forceinline__ void stage_block(Words& words, Shared& shared, int block, int thread) {
  __syncwarp();
  for_each_fragment(words, shared, thread, [](std::byte* address, uint32_t (&four)[4]) {
    hopper::store_fragments(address, four);
  });
  hopper::fence_for_copies();
  __syncwarp();
  if (thread % kWarp == 0) shared.staged[block].arrive();
}

/// Straight from global memory, since the staging area has room for one block's addend only.
__device__ __forceinline__ void load_addend(Words& words, const Params& p, Position start,
                                            int thread) {
  const Matrices& addend = p.addend_view;
  const int64_t cols = addend.cols - start.col;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t row = start.row + accumulator_row(thread, 2 * half);
    const auto* pairs = static_cast<const uint32_t*>(addend.data) +
                        (start.batch * addend.batch_stride + row * addend.row_stride + start.col +
                         accumulator_col(thread, 0)) /
                            2;
    const int runs = row < addend.rows ? static_cast<int>(cols / kRun) : 0;
#pragma unroll
    for (int run = 0; run < kBlock / kRun; ++run)
      words[2 * run + half] = run < runs ? pairs[run * kRun / 2] : 0;
  }
}

enum class Epilogue : uint8_t { kRound, kScale, kBias, kAdd };

/// For `Epilogue::kAdd`, `words` come with the addend in them.
template <DType kType, Epilogue kEpilogue>
__device__ __forceinline__ void round_block(Words& words, const Accumulators& accumulators,
                                            int block, const Params& p, const Shared& shared,
                                            int thread) {
#pragma unroll
  for (int i = 0; i < kPerBlock / 2; ++i) {
    const int first = block * kPerBlock + 2 * i;
    if constexpr (kEpilogue == Epilogue::kBias)
      words[i] = shared.bias[accumulator_col(thread, first) / 2];
    float pair[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      pair[half] = accumulators[first + half];
      if constexpr (kEpilogue == Epilogue::kScale) pair[half] *= p.alpha;
      if constexpr (kEpilogue == Epilogue::kBias || kEpilogue == Epilogue::kAdd)
        pair[half] = epilogue(pair[half], p.alpha, p.beta, unpack<kType>(words[i], half));
    }
    words[i] = pack<kType>(pair[0], pair[1]);
  }
}

/// Stages the first block, and leaves the second in `tile`.
template <DType kType, Epilogue kEpilogue>
__device__ __forceinline__ void round_tile(const Accumulators& accumulators, const Params& p,
                                           Shared& shared, Unfinished& tile, int turn, int thread) {
  Words& words = tile.second_block;
  if constexpr (kEpilogue == Epilogue::kAdd) {
    for_each_fragment(words, shared, thread, [](std::byte* address, uint32_t (&four)[4]) {
      hopper::load_fragments(address, four);
    });
  }
  round_block<kType, kEpilogue>(words, accumulators, 0, p, shared, thread);
  tile.first_print = print_of_words(words, shared, thread);
  stage_block(words, shared, 0, thread);
  if constexpr (kEpilogue == Epilogue::kAdd)
    load_addend(words, p, block_start(p.schedule.tile(turn, hopper::rank_in_cluster()), 1), thread);
  round_block<kType, kEpilogue>(words, accumulators, 1, p, shared, thread);
}

/// Leaves the warp's shares of both blocks, and stages the second.
__device__ __forceinline__ void finish_tile(Unfinished& tile, Shared& shared, uint32_t parity,
                                            int thread) {
  const int lane = thread % kWarp;
  const Sum first = sum_of(tile.partials[0], shared, thread);
  const Sum second = sum_of(tile.partials[1], shared, thread);
  // Each quarter of the warp ends up with one of these.
  double sums[] = {first.value, first.energy, second.value, second.energy};
  fold_lanes<kWarp / 2, kWarp / 4, 4>(sums, lane);
#pragma unroll
  for (int distance = kWarp / 8; distance > 0; distance /= 2)
    sums[0] += __shfl_xor_sync(kAllLanes, sums[0], distance);
  const uint32_t prints[] = {warp_sum(tile.first_print),
                             warp_sum(print_of_words(tile.second_block, shared, thread))};

  shared.vacant[1].wait_unwatched(parity);
  Shares& shares = shared.shares[lane / (kWarp / 2)];
  const int warp = thread / kWarp;
  if (lane % (kWarp / 2) == 0) {
    shares.values[warp] = sums[0];
    shares.prints[warp] = lane == 0 ? prints[0] : prints[1];
  }
  if (lane % (kWarp / 2) == kWarp / 4) shares.energies[warp] = sums[0];
  stage_block(tile.second_block, shared, 1, thread);
}

/// Applies the fault and copies out the inspected block. The loop runs over a copy in local
/// memory, because 128 inlined faults would take minutes to compile.
__device__ __forceinline__ void drill_accumulators(Accumulators& accumulators, const Params& p,
                                                   Tile tile, int thread) {
  const int sm = hopper::sm_id();
  const Fault& fault = fault_of(p);
#pragma unroll
  for (int block = 0; block < kTileBlocks; ++block) {
    const Position start = block_start(tile, block);
    const bool faulty = may_hit(fault, Fault::Stage::kAccumulator, start, sm);
    const bool inspected = p.inspection != nullptr && same_block(p.inspected, start);
    if (!faulty && !inspected) continue;
    float copy[kPerBlock];
#pragma unroll
    for (int i = 0; i < kPerBlock; ++i) copy[i] = accumulators[block * kPerBlock + i];
#pragma unroll 1
    for (int i = 0; i < kPerBlock; ++i) {
      const int row = accumulator_row(thread, i);
      const int col = accumulator_col(thread, i);
      const Position at{start.batch, start.row + row, start.col + col};
      if (!inside(p, at)) continue;
      if (faulty) copy[i] = static_cast<float>(fault.apply(copy[i], DType::kFloat32, at, sm));
      if (inspected) p.inspection->accumulator[row * kBlock + col] = copy[i];
    }
#pragma unroll
    for (int i = 0; i < kPerBlock; ++i) accumulators[block * kPerBlock + i] = copy[i];
  }
}

/// `warp` counts from the first multiplying warp, and is known to be the same in all its lanes.
template <DType kType, bool kAMnMajor, bool kBMnMajor, bool kDrill>
__device__ __forceinline__ void multiply(const Params& p, Shared& shared, int warp, int lane) {
  // In this form, ptxas can derive an address from the thread's index again, and need not spill it.
  const auto thread = static_cast<int>((threadIdx.x - (kCtaThreads - kMultipliers)) % kMultipliers);
  Accumulators accumulators = {};
  Unfinished tile = {};
  Cursor cursor;
  uint32_t parity = 0;
  for (int turn = first_turn(); turn < p.schedule.turns(); turn += turn_stride(), parity ^= 1) {
    multiply_tile<kType, kAMnMajor, kBMnMajor>(accumulators, p, shared, cursor, parity, warp / 4,
                                               lane, [&] {
                                                 if (turn != first_turn())
                                                   finish_tile(tile, shared, parity ^ 1, thread);
                                               });
    if constexpr (kDrill) {
      drill_accumulators(accumulators, p, p.schedule.tile(turn, hopper::rank_in_cluster()), thread);
    }
    take_partials(accumulators, shared, tile, thread);
    shared.vacant[0].wait(parity);
    __syncwarp();
    if (p.addend_kind == Addend::kRow) {
      round_tile<kType, Epilogue::kBias>(accumulators, p, shared, tile, turn, thread);
    } else if (p.addend_kind == Addend::kMatrix) {
      round_tile<kType, Epilogue::kAdd>(accumulators, p, shared, tile, turn, thread);
    } else if (p.alpha != 1) {
      round_tile<kType, Epilogue::kScale>(accumulators, p, shared, tile, turn, thread);
    } else {
      round_tile<kType, Epilogue::kRound>(accumulators, p, shared, tile, turn, thread);
    }
  }
  finish_tile(tile, shared, parity ^ 1, thread);
}

}  // namespace aegis::gpu::fused
