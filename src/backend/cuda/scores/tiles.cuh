// Moving and multiplying tiles, for both passes.
//
// A warp with products in flight waits unwatched, because a trap there would make ptxas serialise
// them. The loading thread covers those waits: it stays, under the watchdog, until all have ended.
#pragma once

#include "backend/cuda/launch.cuh"
#include "backend/cuda/runs.cuh"
#include "backend/cuda/scores/instructions.cuh"
#include "backend/cuda/scores/params.h"

namespace aegis::gpu::flash {

/// A place in a ring of stages.
template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  /// Returns the place that it leaves.
  __device__ __forceinline__ Cursor advance() {
    const Cursor left = *this;
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
    return left;
  }
};

/// A computing thread. The compiler knows that `warp` is the same in all its lanes.
struct Thread {
  int warp;
  int lane;

  [[nodiscard]] __device__ __forceinline__ int index() const { return warp * kWarp + lane; }
  [[nodiscard]] __device__ __forceinline__ int warpgroup() const { return warp / 4; }
  /// In the tile: the upper (0) or lower (1) of the two in which it has accumulators.
  [[nodiscard]] __device__ __forceinline__ int row(int half) const {
    return accumulator_row(index(), 2 * half);
  }
  [[nodiscard]] __device__ __forceinline__ int first_col() const {
    return accumulator_col(lane, 0);
  }

  /// For the whole warp, whose lanes have met since their last use of what the barrier guards.
  __device__ __forceinline__ void arrive(hopper::Barrier& barrier) const {
    if (lane == 0) barrier.arrive();
  }

  /// Hands what the warp wrote in shared memory to the tensor cores and the copy engine.
  __device__ __forceinline__ static void publish() {
    hopper::fence_for_copies();
    __syncwarp();
  }

  /// Waits until the warp's stores have read their shared memory.
  __device__ __forceinline__ static void wait_for_stores() {
    hopper::wait_for_stores();
    __syncwarp();
  }
};

/// Tells the compiler that all lanes have this value, so that it need not take a register in each.
__device__ __forceinline__ int uniform_of(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// Negative `warp`s are the loading warpgroup's.
__device__ __forceinline__ Thread this_thread() {
  return {uniform_of(static_cast<int>(threadIdx.x / kWarp)) - 4,
          static_cast<int>(threadIdx.x % kWarp)};
}

/// Which of its two rows a thread's accumulator is in.
__device__ __forceinline__ constexpr int half_of(int index) { return index / 2 % 2; }

/// The result is also the warp's part of a left operand.
template <DType kType, int kCount>
__device__ __forceinline__ void round_all(const float (&values)[kCount],
                                          uint32_t (&words)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) words[i] = pack<kType>(values[2 * i], values[2 * i + 1]);
}

/// 16-bit numbers in shared memory; see `element_offset`.
template <int kRows, int kCols>
struct alignas(1024) Matrix {
  static constexpr int kSlabBytes = kRows * kLineBytes;
  static constexpr int kBytes = kCols / kLine * kSlabBytes;

  std::byte bytes[kBytes];

  /// For a row that is a multiple of 8, and a column that is one of 64.
  [[nodiscard]] __device__ __forceinline__ uint32_t address(int row = 0, int col = 0) const {
    return hopper::shared_address(bytes) + col / kLine * kSlabBytes + row * kLineBytes;
  }

  /// For one thread, which has told the barrier to expect `kBytes`.
  __device__ __forceinline__ void load(const CUtensorMap& map, Origin origin, int head, int row,
                                       hopper::Barrier& barrier) {
#pragma unroll
    for (int slab = 0; slab < kCols / kLine; ++slab) {
      hopper::load_box(map, bytes + slab * kSlabBytes, barrier, slab * kLine, origin.row + row,
                       head, origin.outer);
    }
  }

  /// Writes a warp's 16 rows from column `col` on, for the tensor cores or the copy engine. They
  /// may read once the warp has called `publish`.
  template <int kCount>
  __device__ __forceinline__ void write(const uint32_t (&words)[kCount], Thread thread,
                                        int col = 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const uint32_t four[] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      hopper::store_fragments(bytes + fragment_offset(thread, col + 4 * i), four);
    }
  }

  /// Reads a warp's 16 rows as a left operand.
  __device__ __forceinline__ void read(uint32_t (&words)[kCols / 4], Thread thread) const {
#pragma unroll
    for (int i = 0; i < kCols / 4; i += 4) {
      uint32_t four[4];
      hopper::load_fragments(bytes + fragment_offset(thread, 4 * i), four);
#pragma unroll
      for (int j = 0; j < 4; ++j) words[i + j] = four[j];
    }
  }

  /// For the elected lane: starts storing those rows.
  __device__ __forceinline__ void store(const CUtensorMap& map, Origin origin, int head, int row,
                                        int warp) const {
#pragma unroll
    for (int slab = 0; slab < kCols / kLine; ++slab) {
      hopper::store_box(map, bytes + slab * kSlabBytes + warp * kWarpRows * kLineBytes,
                        slab * kLine, origin.row + row + warp * kWarpRows, head, origin.outer);
    }
  }

 private:
  __device__ __forceinline__ static int fragment_offset(Thread thread, int col) {
    return element_offset(kRows, thread.warp * kWarpRows + thread.lane % 16,
                          col + thread.lane / 16 * 8);
  }
};

/// A warpgroup's rows of a tile, as the left operand of dot products.
template <DType kType, int kWidth>
struct RowsInShared {
  uint32_t address;

  __device__ __forceinline__ RowsInShared(const Matrix<kTile, kWidth>& tile, Thread thread)
      : address(tile.address(thread.warpgroup() * kWarpgroupRows)) {}

  template <int kCount>
  __device__ __forceinline__ void multiply(float (&d)[kCount], int slice, uint64_t b) const {
    hopper::mma_from_shared<kType, false>(d, descriptor(address, kTile, false, slice), b,
                                          slice > 0);
  }
};

/// The same with half the traffic in shared memory, where there are registers to spare.
template <DType kType, int kWidth>
struct RowsInRegisters {
  uint32_t words[kWidth / 4];

  __device__ __forceinline__ RowsInRegisters(const Matrix<kTile, kWidth>& tile, Thread thread) {
    tile.read(words, thread);
  }

  template <int kCount>
  __device__ __forceinline__ void multiply(float (&d)[kCount], int slice, uint64_t b) const {
    hopper::mma_from_registers<kType, false>(d, words + 4 * slice, b, slice > 0);
  }
};

/// Starts d = a b^T, with the rows of `b` from `first` on. Both passes make their scores with this,
/// one as Q K^T and the other as K Q^T. The bits are the same: the steps over the channels come in
/// the same order, and a step treats its two operands alike.
template <int kCount, typename Rows, int kRows, int kWidth>
__device__ __forceinline__ void start_dot_products(float (&d)[kCount], const Rows& a,
                                                   const Matrix<kRows, kWidth>& b, int first = 0) {
  hopper::begin_mmas();
#pragma unroll
  for (int slice = 0; slice < kWidth / kMmaDepth; ++slice)
    a.multiply(d, slice, descriptor(b.address(first), kRows, false, slice));
  hopper::commit_mmas();
}

/// Starts d += a b, over `kDepth` rows of `b` from `first` on.
template <DType kType, int kDepth, int kRows, int kWidth>
__device__ __forceinline__ void start_adding(float (&d)[kWidth / 2], const uint32_t* a,
                                             const Matrix<kRows, kWidth>& b, int first = 0) {
  hopper::begin_mmas();
#pragma unroll
  for (int slice = 0; slice < kDepth / kMmaDepth; ++slice) {
    hopper::mma_from_registers<kType, true>(
        d, a + 4 * slice, descriptor(b.address(), kRows, true, first / kMmaDepth + slice), true);
  }
  hopper::commit_mmas();
}

}  // namespace aegis::gpu::flash
