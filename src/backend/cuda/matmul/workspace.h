// The scratch memory of one job: what the first kernel measures, and the judge reads.
#pragma once

#include "sensors/matmul/kernels.h"

namespace aegis::gpu {

struct BlockRecord {
  BlockSums sums;  ///< The judge adds `product` and `score`.
  double score;
  int32_t sm;
  bool store_differs;
};

/// The first kernel zeroes these, so that the memory may arrive uninitialised.
struct alignas(16) JudgeCounters {
  uint32_t claimed_items;
  uint32_t finished_items;
  /// The CTAs that have scored their blocks and, from bit 16, those of them with something to say.
  uint32_t finished_ctas;
  uint32_t flagged_blocks;
  unsigned long long unjudged_blocks;
  unsigned long long worst;  ///< The highest `rank_of` a block.
};

struct Workspace {
  /// The judge takes square patches of so many blocks a side, and cuts K into chunks.
  static constexpr int kPatchSide = 8;
  static constexpr int kMostStamps = 256;

  JudgeCounters* counters = nullptr;  ///< Null if the job takes no sums.
  BlockRecord* records = nullptr;
  double* a_sums = nullptr;   ///< s'A for each band of rows, in fp64 for its range.
  double* b_sums = nullptr;   ///< Bt for each band of columns.
  Sum* chunk_sums = nullptr;  ///< For each chunk, each block's `product` over it.
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  int64_t depth = 0;  ///< K, padded with a zero to an even number for 16-byte loads.
  int64_t chunk = 0;
  /// Unless `stamp` is zero, each of the first kernel's CTAs writes it here once it has taken its
  /// operand sums. The judge then need not wait for the whole kernel before it multiplies them.
  uint64_t* stamps = nullptr;
  uint64_t stamp = 0;
  int stamping_ctas = 0;
  /// In a CUDA graph: the job's draw, and the weights for every value of it.
  Draw* draw = nullptr;
  const Weights* all_weights = nullptr;

  Workspace() = default;

  /// `memory` holds `bytes(operands)`, aligned to 16.
  Workspace(const Operands& operands, void* memory)
      : counters(static_cast<JudgeCounters*>(memory)),
        block_rows(operands.out.block_rows()),
        block_cols(operands.out.block_cols()),
        depth(round_up(operands.a.cols, 2)),
        chunk(chunk_for(operands)),
        stamps(reinterpret_cast<uint64_t*>(counters + 1)) {
    a_sums = reinterpret_cast<double*>(stamps + kMostStamps);
    b_sums = a_band(operands.out.batch, 0);
    chunk_sums = reinterpret_cast<Sum*>(b_band(operands.out.batch, 0));
    records = reinterpret_cast<BlockRecord*>(chunk_sums + operands.out.blocks() * chunks());
  }

  /// Long chunks cost less, and short ones give few patches enough CTAs to fill the chip.
  static int64_t chunk_for(const Operands& operands) {
    constexpr int64_t kShortest = 256;
    constexpr int64_t kLongest = 1024;
    constexpr int64_t kEnoughItems = 128;
    const Matrices& out = operands.out;
    const int64_t patches =
        out.batch * ceil_div(out.block_rows(), kPatchSide) * ceil_div(out.block_cols(), kPatchSide);
    int64_t chunk = kLongest;
    while (chunk > kShortest && patches * ceil_div(operands.a.cols, chunk) < kEnoughItems)
      chunk /= 2;
    return chunk;
  }

  static size_t bytes(const Operands& operands) {
    const Matrices& out = operands.out;
    const int64_t bands = out.batch * (out.block_rows() + out.block_cols());
    const int64_t chunks = ceil_div(operands.a.cols, chunk_for(operands));
    return sizeof(JudgeCounters) + kMostStamps * sizeof(uint64_t) +
           bands * round_up(operands.a.cols, 2) * sizeof(double) +
           out.blocks() * (chunks * sizeof(Sum) + sizeof(BlockRecord));
  }

  [[nodiscard]] AEGIS_HD bool present() const { return counters != nullptr; }
  /// For kernels: whether to take sums this time.
  [[nodiscard]] AEGIS_HD bool wanted() const { return present() && is_drawn(draw); }
  [[nodiscard]] AEGIS_HD int64_t chunks() const { return ceil_div(depth, chunk); }

  // NOLINTBEGIN(bugprone-return-const-ref-from-parameter)
  /// For kernels. `given` are those of the job's ticket.
  [[nodiscard]] AEGIS_HD const Weights& row_weights(const Weights& given) const {
    return draw == nullptr ? given : all_weights[row_draw(draw->bits) % kWeightDraws];
  }
  [[nodiscard]] AEGIS_HD const Weights& col_weights(const Weights& given) const {
    return draw == nullptr ? given : all_weights[col_draw(draw->bits) % kWeightDraws];
  }
  // NOLINTEND(bugprone-return-const-ref-from-parameter)

  [[nodiscard]] AEGIS_HD double* a_band(int64_t batch, int64_t block_row) const {
    return a_sums + (batch * block_rows + block_row) * depth;
  }
  [[nodiscard]] AEGIS_HD double* b_band(int64_t batch, int64_t block_col) const {
    return b_sums + (batch * block_cols + block_col) * depth;
  }
  [[nodiscard]] AEGIS_HD int64_t index_of(int64_t batch, int64_t block_row,
                                          int64_t block_col) const {
    return (batch * block_rows + block_row) * block_cols + block_col;
  }
};

/// Whether the job's kernels may overlap their neighbours in the stream. Older drivers cannot
/// capture that, and a graph's launches are cheap anyway.
inline bool may_start_early(const Job& job) {
  return job.goal == Job::Goal::kJudge && job.draw == nullptr;
}

}  // namespace aegis::gpu
