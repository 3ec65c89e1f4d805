// Shadows the instructions that only attention uses.
#pragma once

#include "backend/cuda/hopper.cuh"

namespace aegis::gpu::hopper {

void load_box(const CUtensorMap& map, void* to, Barrier& barrier, int x, int y, int z, int w);
void store_box(const CUtensorMap& map, const void* from, int x, int y, int z, int w);
void load_bytes(void* to, const void* from, int bytes, Barrier& barrier);
void add_floats(float* to, const void* from, int bytes);

inline float power_of_two(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

inline float reciprocal(float value) { return 1 / value; }

inline uint64_t multiply_add(uint32_t a, uint32_t b, uint64_t sum) { return sum + uint64_t{a} * b; }

inline void add_word(uint64_t* to, uint64_t word) { *to += word; }

template <typename Register, int kCount>
void pin(Register (& /*registers*/)[kCount]) {}

/// Where a warp keeps an element of its 16 x 16 of A.
struct RegisterPlace {
  int lane;
  int word;
  int half;
};
constexpr RegisterPlace place_in_registers(int row, int k) {
  return {row % 8 * 4 + k % 8 / 2, k / 8 * 2 + row / 8, k % 2};
}

template <DType kType, bool kMnMajor, int kCount>
void mma_from_shared(float (&d)[kCount], uint64_t a, uint64_t b, bool add) {
  start_product({kType, kMnMajor, kMnMajor, d, a, b, add, kCount});
}

template <DType kType, bool kMnMajor, int kCount>
void mma_from_registers(float (&d)[kCount], const uint32_t* a, uint64_t b, bool add) {
  start_product({kType, false, kMnMajor, d, 0, b, add, kCount, a});
}

}  // namespace aegis::gpu::hopper
