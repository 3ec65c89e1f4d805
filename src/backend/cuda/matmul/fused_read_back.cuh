// The fused kernel reads each block back while it is still in L2. So the rounded output's checksum
// is of what memory holds, and its fingerprint can be compared with that of the registers.
#pragma once

#include "backend/cuda/matmul/fused_shared.cuh"
#include "backend/cuda/matmul/strip_sum.cuh"

namespace aegis::gpu::fused {

/// A lane's strip of an aligned matrix: eight columns of 16 rows, with zeros past the edges.
template <DType kType>
class StoredStrip {
 public:
  static constexpr int kLines = kBlock / kQuarters / 2;

  __device__ __forceinline__ StoredStrip(const Matrices& out, Position first)
      : data_(static_cast<const uint16_t*>(out.data) + first.batch * out.batch_stride +
              first.row * out.row_stride + first.col),
        pitch_(out.row_stride),
        lines_(first.col < out.cols ? static_cast<int>(out.rows - first.row) : 0) {}

  /// Goes past L1, which may hold a sector from before a neighbouring block was stored into it.
  template <int kCount>
  __device__ __forceinline__ void load(int first, Run<kType> (&runs)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto* address = reinterpret_cast<const uint4*>(data_ + (first + i) * pitch_);
      const uint4 words = first + i < lines_ ? __ldcg(address) : uint4{};
      runs[i] = {{words.x, words.y, words.z, words.w}};
    }
  }

 private:
  const uint16_t* data_;
  int64_t pitch_;
  int lines_;
};

/// For one warp, which loads `kAhead` lines at a time. That and the warp change no bit.
template <DType kType, int kAhead>
__device__ __forceinline__ Share read_quarter(const Matrices& view, const Shared& shared,
                                              Position start, int quarter, int lane) {
  constexpr int kLines = StoredStrip<kType>::kLines;
  const int row = (2 * quarter + lane / 16) * kLines;
  const int col = lane % 16 * kRun;
  uint32_t print = 0;
  const Sum sum = warp_sum(printed_sum<kType, kLines, kAhead>(
      StoredStrip<kType>(view, {start.batch, start.row + row, start.col + col}),
      {shared.row_weights + row, 1, shared.col_weights + col}, print));
  return {sum.value, sum.energy, warp_sum(print)};
}

/// For one warp. The view is the output or the addend.
template <DType kType>
__device__ __forceinline__ Share read_block(const Matrices& view, const Shared& shared,
                                            Position start, int lane) {
  Share total = {};
#pragma unroll 1
  for (int quarter = 0; quarter < kQuarters; ++quarter)
    total += read_quarter<kType, lines_ahead(kType)>(view, shared, start, quarter, lane);
  return total;
}

/// For each multiplying warp. Nothing hides the last tile's time, so all eight share it.
template <DType kType>
__device__ __forceinline__ void read_last_tile_back(const Params& p, Shared& shared, int warp,
                                                    int lane) {
  const int block = warp / kQuarters;
  const Position start =
      block_start(p.schedule.tile(last_turn(p), hopper::rank_in_cluster()), block);
  if (!shared.takes_sums || !inside(p, start)) return;
  shared.written[block].wait(0);
  const int quarter = warp % kQuarters;
  const Share share =
      read_quarter<kType, StoredStrip<kType>::kLines>(p.out_view, shared, start, quarter, lane);
  if (lane != 0) return;
  Shares& shares = shared.shares[block];
  shares.values[quarter] = share.value;
  shares.energies[quarter] = share.energy;
  shares.prints[quarter] = share.print;
  shared.read[block].arrive();
}

/// For the block's storing warp. For the last tile it must have taken the multipliers' shares.
template <DType kType>
__device__ __forceinline__ Share read_block_back(const Params& p, Shared& shared, Position start,
                                                 int block, bool is_last, int lane) {
  if (lane == 0) hopper::wait_for_writes();
  __syncwarp();
  if (!is_last) return read_block<kType>(p.out_view, shared, start, lane);
  if (lane == 0) shared.written[block].arrive();
  shared.read[block].wait(0);
  Share total = {};
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) total += shared.shares[block][quarter];
  return total;
}

}  // namespace aegis::gpu::fused
