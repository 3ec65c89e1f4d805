// Loads from global to shared memory that hold no register while they are in flight.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

namespace aegis::gpu {

/// Starts to copy a value of 4, 8 or 16 bytes. Unless it is `wanted`, reads nothing and gives
/// zeros.
template <typename Value>
__device__ __forceinline__ void fetch(Value& to, const void* from, bool wanted) {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :
               : "r"(static_cast<unsigned>(__cvta_generic_to_shared(&to))), "l"(from),
                 "n"(sizeof(Value)), "r"(wanted ? unsigned{sizeof(Value)} : 0U)
               : "memory");
#else
  to = {};
  if (wanted) std::memcpy(&to, from, sizeof(Value));
#endif
}

/// This thread's fetches since the last call become a group.
__device__ __forceinline__ void group_fetches() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits until at most the last `kPending` of this thread's groups are in flight.
template <int kPending>
__device__ __forceinline__ void await_fetches() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
#endif
}

}  // namespace aegis::gpu
