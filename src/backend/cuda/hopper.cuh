// Every Hopper instruction that the kernels use, mostly through CUTLASS. For *_sm90a.cu files.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "aegis/tensor.h"

namespace aegis::gpu::hopper {

/// CUTLASS leaves the memory clobber off several instructions that order memory.
__device__ __forceinline__ void compiler_fence() { asm volatile("" ::: "memory"); }

/// Dynamic shared memory, aligned for the 128-byte swizzle.
__device__ __forceinline__ void* shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return dynamic_shared;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return cute::cast_smem_ptr_to_uint(pointer);
}

__device__ __forceinline__ int sm_id() {
  int id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

__device__ __forceinline__ int rank_in_cluster() { return cute::block_rank_in_cluster(); }

/// These two move registers between the warpgroups of a CTA. All of a warpgroup must call them.
template <int kPerThread>
__device__ __forceinline__ void lower_registers() {
  cutlass::arch::warpgroup_reg_dealloc<kPerThread>();
}

template <int kPerThread>
__device__ __forceinline__ void raise_registers() {
  cutlass::arch::warpgroup_reg_alloc<kPerThread>();
}

/// True in one lane of the warp, and always the same one. Unlike a test of the lane's number, it
/// lets ptxas issue a copy without a loop over the lanes.
__device__ __forceinline__ bool elected() { return cute::elect_one_sync() != 0; }

/// A barrier for all threads of the cluster, which also publishes newly made `Barrier`s.
__device__ __forceinline__ void sync_cluster() {
  __syncwarp();
  cutlass::arch::fence_barrier_init();
  cute::cluster_sync();
  compiler_fence();
}

/// Orders this thread's accesses to shared memory before later ones by the copy engine.
__device__ __forceinline__ void fence_for_copies() {
  compiler_fence();
  cute::tma_store_fence();
  compiler_fence();
}

/// An mbarrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  using Native = cutlass::arch::ClusterTransactionBarrier;

  uint64_t word;

  __device__ __forceinline__ void init(int arrivals) { Native::init(&word, arrivals); }

  __device__ __forceinline__ void arrive() {
    compiler_fence();
    Native::arrive(&word);
  }

  /// Arrives at the same barrier of the cluster's CTA `rank`.
  __device__ __forceinline__ void arrive_at(int rank) {
    compiler_fence();
    Native::arrive(&word, rank, 1);
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    compiler_fence();
    Native::arrive_and_expect_tx(&word, bytes);
  }

  /// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
  __device__ __forceinline__ void wait(uint32_t parity) {
#ifdef AEGIS_CUDA_WATCHDOG
    constexpr long long kPatienceCycles = 20'000'000'000;
    const long long start = clock64();
    while (!Native::try_wait(&word, parity)) {
      if (clock64() - start > kPatienceCycles) __trap();
    }
    compiler_fence();
#else
    wait_unwatched(parity);
#endif
  }

  /// For a warp with products in flight, where a trap would make ptxas add waits of its own. Some
  /// other warp must be waiting for this one under the watchdog.
  __device__ __forceinline__ void wait_unwatched(uint32_t parity) {
    Native::wait(&word, parity);
    compiler_fence();
  }
};

inline constexpr auto kCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

/// Spares the first copy through this map the wait for it.
__device__ __forceinline__ void prefetch(const CUtensorMap& map) {
  cute::prefetch_tma_descriptor(&map);
}

/// Copies a box of a rank-3 tensor; `x` is the contiguous axis. Beyond the edges it reads zeros.
__device__ __forceinline__ void load_box(const CUtensorMap& map, void* to, Barrier& barrier, int x,
                                         int y, int z) {
  cute::SM90_TMA_LOAD_3D::copy(&map, &barrier.word, kCacheHint, to, x, y, z);
}

/// The same, to the same address and barrier in both CTAs of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(const CUtensorMap& map, void* to,
                                                  Barrier& barrier, int x, int y, int z) {
  cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, &barrier.word, 0b11, kCacheHint, to, x, y, z);
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, const void* from, int x, int y,
                                          int z) {
  cute::SM90_TMA_STORE_3D::copy(&map, from, x, y, z);
  cute::tma_store_arrive();
}

/// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void wait_for_stores() { cute::tma_store_wait<0>(); }

/// Waits until they are in global memory, for this thread and those that it synchronises with.
__device__ __forceinline__ void wait_for_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

/// Moves four 8x8 matrices of 16-bit numbers. Lane i names row i % 8 of matrix i / 8.
__device__ __forceinline__ void store_fragments(void* row, const uint32_t (&words)[4]) {
  cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                *static_cast<cute::uint128_t*>(row));
}

__device__ __forceinline__ void load_fragments(const void* row, uint32_t (&words)[4]) {
  cute::SM75_U32x4_LDSM_N::copy(*static_cast<const cute::uint128_t*>(row), words[0], words[1],
                                words[2], words[3]);
}

/// Keeps the compiler from moving uses of the accumulators across this point.
__device__ __forceinline__ void pin(float (&accumulators)[128]) {
#pragma unroll
  for (float& accumulator : accumulators) cute::warpgroup_fence_operand(accumulator);
}

__device__ __forceinline__ void begin_mmas() { cute::warpgroup_arrive(); }
__device__ __forceinline__ void commit_mmas() { cute::warpgroup_commit_batch(); }

/// Waits until at most `kPending` committed groups are still running.
template <int kPending>
__device__ __forceinline__ void wait_for_mmas() {
  cute::warpgroup_wait<kPending>();
}

template <typename Atom, size_t... kIndex>
__device__ __forceinline__ void issue_mma(float (&d)[128], uint64_t a, uint64_t b, bool add,
                                          std::index_sequence<kIndex...>) {
  Atom::fma(a, b, d[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(add));
}

/// Starts d = a * b, or d += a * b, of 64 x 256 x 16 for a warpgroup. `a` and `b` are descriptors.
template <DType kType, bool kAMnMajor, bool kBMnMajor>
__device__ __forceinline__ void mma(float (&d)[128], uint64_t a, uint64_t b, bool add) {
  namespace gmma = cute::SM90::GMMA;
  constexpr auto kA = kAMnMajor ? gmma::Major::MN : gmma::Major::K;
  constexpr auto kB = kBMnMajor ? gmma::Major::MN : gmma::Major::K;
  using Atom =
      std::conditional_t<kType == DType::kBFloat16, gmma::MMA_64x256x16_F32BF16BF16_SS<kA, kB>,
                         gmma::MMA_64x256x16_F32F16F16_SS<kA, kB>>;
  issue_mma<Atom>(d, a, b, add, std::make_index_sequence<128>{});
}

}  // namespace aegis::gpu::hopper
