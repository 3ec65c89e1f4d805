// Shadows the runtime's header, so that kernels compile as C++ and run on fibres.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "emulator/fibres.h"
#include "emulator/machine.h"

#undef __device__
#undef __global__
#undef __grid_constant__
#undef __launch_bounds__
#undef __forceinline__
#undef __shared__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
// Only kernels without clusters have static shared memory, and their CTAs run one at a time.
#define __shared__ static

inline const uint3& threadIdx = aegis::emulator::current.threadIdx;
inline const uint3& blockIdx = aegis::emulator::current.blockIdx;
inline const dim3& gridDim = aegis::emulator::current.gridDim;

using std::fma;

inline void __syncthreads() { aegis::emulator::any_in_cta(false); }
inline int __syncthreads_or(int vote) { return aegis::emulator::any_in_cta(vote != 0) ? 1 : 0; }
inline void __syncwarp() { aegis::emulator::exchange_in_warp(0); }
/// Only a loop that waits for another CTA sleeps, and here that CTA has finished or never will.
inline void __nanosleep(unsigned /*nanoseconds*/) {
  aegis::emulator::wait_until([] { return false; });
}
inline void __threadfence() {}
inline void __threadfence_system() {}

template <typename Value>
Value __shfl_sync(unsigned /*mask*/, Value value, unsigned lane) {
  uint64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  std::memcpy(&value, aegis::emulator::exchange_in_warp(word) + lane, sizeof value);
  return value;
}

template <typename Value>
Value __shfl_xor_sync(unsigned mask, Value value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline unsigned __reduce_add_sync(unsigned /*mask*/, unsigned value) {
  const uint64_t* words = aegis::emulator::exchange_in_warp(value);
  return static_cast<unsigned>(std::accumulate(words, words + 32, uint64_t{0}));
}

inline uint4 __ldcg(const uint4* address) { return *address; }

template <typename Word>
Word atomicAdd(Word* word, Word amount) {
  return std::exchange(*word, *word + amount);
}

template <typename Word>
Word atomicMax(Word* word, Word other) {
  return std::exchange(*word, *word > other ? *word : other);
}

template <typename Word>
Word atomicOr(Word* word, Word bits) {
  return std::exchange(*word, *word | bits);
}

template <typename Word>
Word atomicXor(Word* word, Word bits) {
  return std::exchange(*word, *word ^ bits);
}

template <typename Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  static_assert(sizeof(Params) <= 4096, "more than a kernel's parameters may take");
  return aegis::emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                                 [=] { kernel(params); });
}
