// The scratch memory of one job: what the first kernel measures, and the judge reads.
#pragma once

#include "sensors/matmul/kernels.h"

namespace aegis::gpu {

struct BlockRecord {
  BlockSums sums;  ///< The judge adds `product` and `score`.
  double score;
  int32_t sm;
  bool store_differs;
  uint32_t finished_chunks;  ///< The judge counts them in the first block of each patch.
};

/// The first kernel zeroes these, so that the memory may arrive uninitialised.
struct alignas(16) JudgeCounters {
  uint32_t finished_ctas;
  uint32_t flagged_blocks;
  unsigned long long unjudged_blocks;
};

struct Workspace {
  /// The judge cuts K into chunks of this length.
  static constexpr int64_t kChunk = 1024;

  JudgeCounters* counters = nullptr;  ///< Null if the job takes no sums.
  BlockRecord* records = nullptr;
  double* a_sums = nullptr;   ///< s'A for each band of rows, in fp64 for its range.
  double* b_sums = nullptr;   ///< Bt for each band of columns.
  Sum* chunk_sums = nullptr;  ///< Each block's `product` over each chunk.
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  int64_t depth = 0;  ///< K, padded with a zero to an even number for 16-byte loads.
  /// In a CUDA graph: the job's draw, and the weights for every value of it.
  Draw* draw = nullptr;
  const Weights* all_weights = nullptr;

  Workspace() = default;

  /// `memory` holds `bytes(operands)`, aligned to 16.
  Workspace(const Operands& operands, void* memory)
      : counters(static_cast<JudgeCounters*>(memory)),
        block_rows(operands.out.block_rows()),
        block_cols(operands.out.block_cols()),
        depth(round_up(operands.a.cols, 2)) {
    a_sums = reinterpret_cast<double*>(counters + 1);
    b_sums = a_band(operands.out.batch, 0);
    chunk_sums = reinterpret_cast<Sum*>(b_band(operands.out.batch, 0));
    records = reinterpret_cast<BlockRecord*>(chunk_sums + operands.out.blocks() * chunks());
  }

  static size_t bytes(const Operands& operands) {
    const Matrices& out = operands.out;
    const int64_t bands = out.batch * (out.block_rows() + out.block_cols());
    return sizeof(JudgeCounters) + bands * round_up(operands.a.cols, 2) * sizeof(double) +
           out.blocks() * (ceil_div(operands.a.cols, kChunk) * sizeof(Sum) + sizeof(BlockRecord));
  }

  [[nodiscard]] AEGIS_HD bool present() const { return counters != nullptr; }
  /// For kernels: whether to take sums this time.
  [[nodiscard]] AEGIS_HD bool wanted() const { return present() && is_drawn(draw); }
  [[nodiscard]] AEGIS_HD int64_t chunks() const { return ceil_div(depth, kChunk); }

  /// For kernels. `given` are those of the job's ticket.
  [[nodiscard]] AEGIS_HD const Weights& row_weights(const Weights& given) const {
    return draw == nullptr ? given : all_weights[row_draw(draw->bits) % kWeightDraws];
  }
  [[nodiscard]] AEGIS_HD const Weights& col_weights(const Weights& given) const {
    return draw == nullptr ? given : all_weights[col_draw(draw->bits) % kWeightDraws];
  }

  [[nodiscard]] AEGIS_HD double* a_band(int64_t batch, int64_t block_row) const {
    return a_sums + (batch * block_rows + block_row) * depth;
  }
  [[nodiscard]] AEGIS_HD double* b_band(int64_t batch, int64_t block_col) const {
    return b_sums + (batch * block_cols + block_col) * depth;
  }
  [[nodiscard]] AEGIS_HD BlockRecord& record(int64_t batch, int64_t block_row,
                                             int64_t block_col) const {
    return records[(batch * block_rows + block_row) * block_cols + block_col];
  }
};

/// Whether the job's kernels may overlap their neighbours in the stream. Older drivers cannot
/// capture that, and a graph's launches are cheap anyway.
inline bool may_start_early(const Job& job) {
  return job.goal == Job::Goal::kJudge && job.draw == nullptr;
}

}  // namespace aegis::gpu
