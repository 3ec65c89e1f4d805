// The Hopper instructions that attention needs beside those of hopper.cuh. For *_sm90a.cu files.
#pragma once

#include "backend/cuda/hopper.cuh"

namespace aegis::gpu::hopper {

/// As for rank 3, with one more axis.
__device__ __forceinline__ void load_box(const CUtensorMap& map, void* to, Barrier& barrier, int x,
                                         int y, int z, int w) {
  cute::SM90_TMA_LOAD_4D::copy(&map, &barrier.word, kCacheHint, to, x, y, z, w);
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, const void* from, int x, int y,
                                          int z, int w) {
  cute::SM90_TMA_STORE_4D::copy(&map, from, x, y, z, w);
  cute::tma_store_arrive();
}

/// From global to shared memory. Addresses and size are multiples of 16.
__device__ __forceinline__ void load_bytes(void* to, const void* from, int bytes,
                                           Barrier& barrier) {
  cute::SM90_BULK_COPY_G2S::copy(from, &barrier.word, to, bytes);
}

/// Adds shared memory to global memory, atomically for each number. It counts as a store.
__device__ __forceinline__ void add_floats(float* to, const void* from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(to), "r"(shared_address(from)), "r"(bytes)
               : "memory");
  cute::tma_store_arrive();
}

/// One instruction, where `exp2f` adds three for results below 2^-126.
__device__ __forceinline__ float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

/// Within one unit in the last place, and with no call to a slow path.
__device__ __forceinline__ float reciprocal(float value) { return __fdividef(1, value); }

/// ptxas makes one IMAD.WIDE of this spelling, but adds a second instruction to `mad.wide`.
__device__ __forceinline__ uint64_t multiply_add(uint32_t a, uint32_t b, uint64_t sum) {
  asm("{ .reg .u32 low, high;"
      "mov.b64 {low, high}, %0;"
      "mad.lo.cc.u32 low, %1, %2, low;"
      "madc.hi.u32 high, %1, %2, high;"
      "mov.b64 %0, {low, high}; }"
      : "+l"(sum)
      : "r"(a), "r"(b));
  return sum;
}

/// Adds to global memory. Around `atomicAdd` the compiler puts a vote among the lanes.
__device__ __forceinline__ void add_word(uint64_t* to, uint64_t word) {
  asm volatile("red.global.add.u64 [%0], %1;" : : "l"(__cvta_generic_to_global(to)), "l"(word));
}

/// Keeps the compiler from moving uses of a product's registers across this point.
template <typename Register, int kCount>
__device__ __forceinline__ void pin(Register (&registers)[kCount]) {
#pragma unroll
  for (Register& one : registers) cute::warpgroup_fence_operand(one);
}

template <typename Atom, int kCount, size_t... kIndex, typename... Operands>
__device__ __forceinline__ void issue_product(float (&d)[kCount], bool add,
                                              std::index_sequence<kIndex...>,
                                              const Operands&... operands) {
  Atom::fma(operands..., d[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(add));
}

/// Starts d = a * b, or d += a * b, of 64 x (64 or 128) x 16. `a` and `b` are descriptors, both
/// K-major or both MN-major.
template <DType kType, bool kMnMajor, int kCount>
__device__ __forceinline__ void mma_from_shared(float (&d)[kCount], uint64_t a, uint64_t b,
                                                bool add) {
  namespace gmma = cute::SM90::GMMA;
  constexpr auto kMajor = kMnMajor ? gmma::Major::MN : gmma::Major::K;
  using Bf16 = std::conditional_t<kCount == 32, gmma::MMA_64x64x16_F32BF16BF16_SS<kMajor, kMajor>,
                                  gmma::MMA_64x128x16_F32BF16BF16_SS<kMajor, kMajor>>;
  using Fp16 = std::conditional_t<kCount == 32, gmma::MMA_64x64x16_F32F16F16_SS<kMajor, kMajor>,
                                  gmma::MMA_64x128x16_F32F16F16_SS<kMajor, kMajor>>;
  issue_product<std::conditional_t<kType == DType::kBFloat16, Bf16, Fp16>>(
      d, add, std::make_index_sequence<kCount>{}, a, b);
}

/// The same with four registers of A, which must stay as they are until the product is waited for.
template <DType kType, bool kMnMajor, int kCount>
__device__ __forceinline__ void mma_from_registers(float (&d)[kCount], const uint32_t* a,
                                                   uint64_t b, bool add) {
  namespace gmma = cute::SM90::GMMA;
  constexpr auto kA = gmma::Major::K;
  constexpr auto kB = kMnMajor ? gmma::Major::MN : gmma::Major::K;
  using Bf16 = std::conditional_t<kCount == 32, gmma::MMA_64x64x16_F32BF16BF16_RS<kA, kB>,
                                  gmma::MMA_64x128x16_F32BF16BF16_RS<kA, kB>>;
  using Fp16 = std::conditional_t<kCount == 32, gmma::MMA_64x64x16_F32F16F16_RS<kA, kB>,
                                  gmma::MMA_64x128x16_F32F16F16_RS<kA, kB>>;
  issue_product<std::conditional_t<kType == DType::kBFloat16, Bf16, Fp16>>(
      d, add, std::make_index_sequence<kCount>{}, a[0], a[1], a[2], a[3], b);
}

}  // namespace aegis::gpu::hopper
