// A persistent Hopper matmul that takes the block checksums from its own shared memory and
// registers. Its twelve warps each have one role:
//
//   0        loads slabs of A and B into a ring of stages
//   1        takes the operand sums from those stages
//   2, 3     store the staged output and read it back, one block each
//   4 to 11  multiply, and round the accumulators for the storers
//
// No cluster waits for another, so the kernel finishes however few SMs are free.
#pragma once

#include "backend/cuda/matmul/fused_multiply.cuh"
#include "backend/cuda/matmul/fused_operands.cuh"
#include "backend/cuda/matmul/fused_store.cuh"

namespace aegis::gpu::fused {

/// Per thread. Together they are the 168 for each with which the CTA starts.
inline constexpr int kMultiplierRegisters = 200;
inline constexpr int kHelperRegisters = 104;

/// Reads global memory only in a CUDA graph, where the kernel does not start early.
__device__ __forceinline__ void set_up(const Params& p, Shared& shared) {
  if (threadIdx.x == 0) {
    hopper::prefetch(p.a.map);
    hopper::prefetch(p.b.map);
    hopper::prefetch(p.out.map);
    for (int stage = 0; stage < kStages; ++stage) {
      shared.loaded[stage].init(1);
      shared.used[stage].init(kClusterCtas * (kMultiplierWarps + 1));
    }
    for (int block = 0; block < kTileBlocks; ++block) {
      shared.vacant[block].init(1);
      shared.staged[block].init(kMultiplierWarps);
      shared.written[block].init(1);
      shared.read[block].init(kQuarters);
    }
    shared.ahead.init(kMultiplierWarps / 2);
    hopper::fence_for_copies();
    shared.takes_sums = p.workspace.wanted();
  }
  const int i = threadIdx.x % kBlock;
  if (threadIdx.x / kBlock == 1) {
    shared.row_weights[i] = p.workspace.row_weights(p.row_weights).values[i];
    shared.scaled_row_weights[i] = kHeadroom * shared.row_weights[i];
  } else if (threadIdx.x / kBlock == 2) {
    shared.col_weights[i] = p.workspace.col_weights(p.col_weights).values[i];
    shared.scaled_col_weights[i] = kHeadroom * shared.col_weights[i];
  }
}

template <DType kType, bool kAMnMajor, bool kBMnMajor, bool kDrill>
__global__ __launch_bounds__(kCtaThreads, 1) void kernel(const __grid_constant__ Params p) {
  Shared& shared = *static_cast<Shared*>(hopper::shared_memory());
  // The shuffle tells the compiler that the roles do not diverge within a warp.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
  const int lane = threadIdx.x % kWarp;
  set_up(p, shared);
  hopper::sync_cluster();
  await_previous_kernel();
  admit_next_kernel();

  if (warp >= 4) {
    hopper::raise_registers<kMultiplierRegisters>();
    multiply<kType, kAMnMajor, kBMnMajor, kDrill>(p, shared, warp - 4, lane);
    read_last_tile_back<kType>(p, shared, warp - 4, lane);
  } else {
    hopper::lower_registers<kHelperRegisters>();
    if (warp >= 2) {
      store_blocks<kType, kDrill>(p, shared, warp - 2, lane);
    } else if (warp == 1) {
      sum_operands<kType, kAMnMajor, kBMnMajor>(p, shared, lane);
    } else if (hopper::elected()) {
      load_operands<kAMnMajor, kBMnMajor>(p, shared);
    }
  }
  // A CTA's shared memory must outlive its partner's last arrival at its barriers.
  hopper::sync_cluster();
  if (blockIdx.x == 0 && threadIdx.x == 0 && p.workspace.draw != nullptr)
    p.workspace.draw->restart_clock();
}

template <bool kDrill, DType kType>
Kernel kernel_for_layout(Variant variant) {
  if (variant.a_mn_major) {
    return variant.b_mn_major ? kernel<kType, true, true, kDrill>
                              : kernel<kType, true, false, kDrill>;
  }
  return variant.b_mn_major ? kernel<kType, false, true, kDrill>
                            : kernel<kType, false, false, kDrill>;
}

template <bool kDrill>
Kernel kernel_for(Variant variant) {
  return variant.dtype == DType::kBFloat16 ? kernel_for_layout<kDrill, DType::kBFloat16>(variant)
                                           : kernel_for_layout<kDrill, DType::kFloat16>(variant);
}

}  // namespace aegis::gpu::fused
