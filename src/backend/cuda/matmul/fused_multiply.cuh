// The fused kernel's two multiplying warpgroups. The tensor cores idle during their epilogue, so
// the check's only part in it is one multiply-add per accumulator, and one addition per four.
#pragma once

#include "backend/cuda/matmul/fused_shared.cuh"
#include "backend/cuda/matmul/strip_sum.cuh"

namespace aegis::gpu::fused {

using Accumulators = float[kAccumulators];
inline constexpr int kPerBlock = kAccumulators / kTileBlocks;

/// One accumulator runs over all of K in order, as in cuBLAS. ptxas serialises wgmma if this loop
/// is unrolled, or if it might not run at all.
template <DType kType, bool kAMnMajor, bool kBMnMajor>
__device__ __forceinline__ void multiply_tile(Accumulators& accumulators, int steps, Shared& shared,
                                              Cursor& cursor, int warpgroup, int lane) {
  int previous = 0;
  int step = 0;
#pragma unroll 1
  do {
    const Step& stage = shared.stages[cursor.stage()].step;
    // In either layout, the lower 64 rows of A are the second half of the slab.
    const uint32_t a = hopper::shared_address(stage.a) + warpgroup * kBoxBytes;
    const uint32_t b = hopper::shared_address(stage.b);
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
    if (step > 0) release_stage(shared, previous, lane);
    previous = cursor.stage();
    cursor.advance();
  } while (++step < steps);
  hopper::wait_for_mmas<0>();
  hopper::pin(accumulators);
  release_stage(shared, previous, lane);
}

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

__device__ __forceinline__ void leave_partials(const Accumulators& accumulators,
                                               const Shared& shared, Handover& handover, int warp,
                                               int thread) {
#pragma unroll
  for (int block = 0; block < kTileBlocks; ++block) {
    float4 sums = partials_of(accumulators, block, shared.col_weights, thread);
    float scale = 1;
    // Headroom from the start would cost precision near 1e-38, so it is taken only on overflow.
    const bool finite = fabsf((sums.x + sums.y) + (sums.z + sums.w)) < INFINITY;
    if (warp_sum(finite ? 0U : 1U) != 0) {
      sums = partials_of(accumulators, block, shared.scaled_col_weights, thread);
      scale = 1 / kHeadroom;
    }
    handover.partials[block][thread] = sums;
    handover.partial_scales[block][warp] = scale;
  }
}

enum class Epilogue : uint8_t { kRound, kScale, kBias, kAdd };

/// Eight accumulators per lane are 16 x 16 elements per warp, which is one `stmatrix`.
template <DType kType, Epilogue kEpilogue>
__device__ __forceinline__ void stage_output(const Accumulators& accumulators, const Params& p,
                                             Shared& shared, int stage, int thread) {
  Handover& handover = shared.stages[stage].handover;
  const int row = thread / kWarp * 16 + thread % 16;
  const int run = thread % kWarp / 16;
  uint32_t sums[kTileBlocks][2] = {};
#pragma unroll
  for (int first = 0; first < kAccumulators; first += 8) {
    const int block = first / kPerBlock;
    const int col = 2 * first;
    std::byte* address = shared.staging(stage, block) + col % kBlock / kLine * kSlabBytes +
                         swizzled(row, col % kLine / kRun + run);
    uint32_t words[4];
    if constexpr (kEpilogue == Epilogue::kAdd) hopper::load_fragments(address, words);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float pair[2];
      const float2 bias =
          *reinterpret_cast<const float2*>(handover.bias + accumulator_col(thread, first + 2 * i));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        pair[half] = accumulators[first + 2 * i + half];
        if constexpr (kEpilogue == Epilogue::kScale) pair[half] *= p.alpha;
        if constexpr (kEpilogue == Epilogue::kBias)
          pair[half] = epilogue(pair[half], p.alpha, p.beta, half == 0 ? bias.x : bias.y);
        if constexpr (kEpilogue == Epilogue::kAdd) {
          pair[half] = epilogue(pair[half], p.alpha, p.beta, unpack<kType>(words[i], half));
        }
      }
      words[i] = pack<kType>(pair[0], pair[1]);
    }
    hopper::store_fragments(address, words);
    sums[block][0] += words[0] + words[2];
    sums[block][1] += words[1] + words[3];
  }
#pragma unroll
  for (int block = 0; block < kTileBlocks; ++block)
    handover.words[thread][block] = {sums[block][0], sums[block][1]};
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
  Cursor cursor;
  uint32_t parity = 0;
  for (int turn = first_turn(); turn < p.schedule.turns(); turn += turn_stride(), parity ^= 1) {
    multiply_tile<kType, kAMnMajor, kBMnMajor>(accumulators, p.schedule.steps, shared, cursor,
                                               warp / 4, lane);
    if constexpr (kDrill) {
      drill_accumulators(accumulators, p, p.schedule.tile(turn, hopper::rank_in_cluster()), thread);
    }
    const int stage = cursor.stage();
    shared.loaded[stage].wait(cursor.parity());
    cursor.advance();
    if (shared.takes_sums)
      leave_partials(accumulators, shared, shared.stages[stage].handover, warp, thread);
    shared.vacant.wait(parity);
    __syncwarp();
    if (p.addend_kind == Addend::kRow) {
      stage_output<kType, Epilogue::kBias>(accumulators, p, shared, stage, thread);
    } else if (p.addend_kind == Addend::kMatrix) {
      stage_output<kType, Epilogue::kAdd>(accumulators, p, shared, stage, thread);
    } else if (p.alpha != 1) {
      stage_output<kType, Epilogue::kScale>(accumulators, p, shared, stage, thread);
    } else {
      stage_output<kType, Epilogue::kRound>(accumulators, p, shared, stage, thread);
    }
    hopper::fence_for_copies();
    __syncwarp();
    if (lane == 0) shared.staged.arrive();
  }
}

}  // namespace aegis::gpu::fused
