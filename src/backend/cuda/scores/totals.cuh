// Adding a thread's results to the call's tables in device memory.
#pragma once

#include "backend/cuda/launch.cuh"
#include "sensors/scores/sums.h"

namespace aegis::gpu::flash {

/// `index` is the sum's number times the width, plus the channel.
__device__ __forceinline__ void add_sum(const scores::Backward& call, int group, int index,
                                        float part) {
  if (part == 0) return;
  atomicAdd(call.sums + group * (attention::kSums * call.problem.width) + index, double{part});
}

__device__ __forceinline__ void add_notes(const scores::Backward& call, int group, uint32_t notes) {
  if (notes != 0) atomicOr(call.notes + group, notes);
}

/// False if any value that went into the sums was not finite.
template <int kCount>
__device__ __forceinline__ bool all_finite(const float (&sums)[kCount]) {
  float total = 0;
#pragma unroll
  for (const float sum : sums) total += sum;
  return fabsf(total) < INFINITY;
}

}  // namespace aegis::gpu::flash
