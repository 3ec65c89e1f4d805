// Shadows Hopper's instructions with their documented meaning. Asynchronous work happens at the
// worst legal moment: loads at once, and products and stores only when they are waited for.
#pragma once

#include <cuda_runtime.h>

#include "aegis/tensor.h"

namespace aegis::gpu::hopper {

using emulator::rank_in_cluster;
using emulator::sync_cluster;

inline void* shared_memory() { return emulator::shared_memory(rank_in_cluster()); }
inline uint32_t shared_address(const void* pointer) {
  return static_cast<const std::byte*>(pointer) - static_cast<std::byte*>(shared_memory());
}
inline int sm_id() { return static_cast<int>(blockIdx.x); }
inline void fence_for_copies() {}

template <int kPerThread>
void lower_registers() {}
template <int kPerThread>
void raise_registers() {}

inline bool elected() { return threadIdx.x % 32 == 0; }

struct Barrier {
  int32_t bytes;
  uint8_t arrivals;
  uint8_t pending;
  uint8_t parity;

  void init(int count);
  void arrive() { update(1, 0); }
  void arrive_at(int rank);
  void arrive_expecting(int expected) { update(1, expected); }
  void wait(uint32_t ended);
  void wait_unwatched(uint32_t ended) { wait(ended); }
  void update(int arrived, int expected);
};

inline void prefetch(const CUtensorMap& /*map*/) {}
void load_box(const CUtensorMap& map, void* to, Barrier& barrier, int x, int y, int z);
void load_box_for_pair(const CUtensorMap& map, void* to, Barrier& barrier, int x, int y, int z);
void store_box(const CUtensorMap& map, const void* from, int x, int y, int z);
void wait_for_stores();
inline void wait_for_writes() { wait_for_stores(); }

void store_fragments(void* row, const uint32_t (&words)[4]);
void load_fragments(const void* row, uint32_t (&words)[4]);

struct Product {
  DType dtype;
  bool a_mn_major;
  bool b_mn_major;
  float* d;
  uint64_t a;
  uint64_t b;
  bool add;
  int accumulators = 128;
  const uint32_t* a_registers = nullptr;  ///< In place of `a`.
};

void start_product(const Product& product);
void commit_mmas();
void finish_products(size_t pending_groups);

inline void pin(float (& /*accumulators*/)[128]) {}
inline void begin_mmas() {}

template <int kPending>
void wait_for_mmas() {
  finish_products(kPending);
}

template <DType kType, bool kAMnMajor, bool kBMnMajor>
void mma(float (&d)[128], uint64_t a, uint64_t b, bool add) {
  start_product({kType, kAMnMajor, kBMnMajor, d, a, b, add});
}

}  // namespace aegis::gpu::hopper
