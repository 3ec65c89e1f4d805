// The arithmetic of the check, for host and device. A back end only deals the work to its threads.
#pragma once

#include "sensors/product/kernels.h"

#ifdef __CUDA_ARCH__
#define AEGIS_UNROLL _Pragma("unroll")
#else
#define AEGIS_UNROLL
#endif

namespace aegis {

/// One of several threads that divide a piece of work.
struct Share {
  int64_t index = 0;
  int64_t of = 1;
};

struct RunSums {
  double values[kRunLength] = {};
};

/// For each depth of a band that is one run deep, the weighted sum over its lines.
template <typename Code>
AEGIS_HD RunSums weigh_lines(const Factor& band, const Weights& weights) {
  const Matrices& shape = band.values;
  const auto weight = [&](int64_t line) {
    return double{weights.values[line]} * band.scale({0, line, 0});
  };
  const auto* data = static_cast<const typename Code::Bits*>(shape.data);
  RunSums sums;
  if (shape.row_stride != 1) {
    for (int64_t line = 0; line < shape.rows; ++line) {
      const ValueRun run =
          load_values<Code>(data + line * shape.row_stride, shape.col_stride, shape.cols);
      const double factor = weight(line);
      for (int k = 0; k < kRunLength; ++k) sums.values[k] += factor * run.values[k];
    }
    return sums;
  }
  for (int64_t line = 0; line < shape.rows; line += kRunLength) {
    double factors[kRunLength];
    for (int i = 0; i < kRunLength; ++i) factors[i] = line + i < shape.rows ? weight(line + i) : 0;
    AEGIS_UNROLL
    for (int k = 0; k < kRunLength; ++k) {
      if (k >= shape.cols) continue;
      const ValueRun run =
          load_values<Code>(data + line + k * shape.col_stride, 1, shape.rows - line);
      for (int i = 0; i < kRunLength; ++i) sums.values[k] += factors[i] * run.values[i];
    }
  }
  return sums;
}

/// The first stage has one item for each run of each band of both operands.
AEGIS_HD int64_t band_items(const ProductProblem& problem) {
  if (problem.only_empty_groups) return 0;
  return (problem.bands(Split::kRows) + problem.bands(Split::kCols)) * problem.runs();
}

AEGIS_HD void sum_band_item(const ProductJob& job, int64_t item) {
  const ProductProblem& problem = job.ticket.problem;
  int64_t slot = item / problem.runs();
  const bool left = slot < problem.bands(Split::kRows);
  if (!left) slot -= problem.bands(Split::kRows);
  const Split side = left ? Split::kRows : Split::kCols;
  const Stretch lines = problem.band(side, slot);
  const Stretch run = problem.run(item % problem.runs());
  if (lines.count <= 0 || run.count <= 0) return;

  const int64_t group = problem.split == Split::kDepth ? run.group : lines.group;
  const Factor band =
      problem.factor(side).part({group, lines.first, run.first}, lines.count, run.count);
  const Weights& weights = left ? job.row_weights : job.col_weights;
  const RunSums sums =
      band.with_code([&](auto code) { return weigh_lines<decltype(code)>(band, weights); });
  double* target = (left ? job.a_sums : job.b_sums) + slot * problem.depth() + run.first;
  for (int k = 0; k < kRunLength; ++k) {
    if (k < run.count) target[k] = sums.values[k];
  }
}

AEGIS_HD void add_term(Sum& sum, double term) {
  sum.value += term;
  sum.energy += term * term;
}

/// A thread's share of the weighted sum of one tile of the output or of the addend.
AEGIS_HD Sum weigh_tile(const ProductJob& job, const Matrices& tile, Share share) {
  if (!tile.present()) return {};
  return Factor{tile}.with_code([&](auto code) {
    constexpr int kRunsAcross = kBlock / kRunLength;
    Sum sum;
    for (int64_t item = share.index; item < tile.rows * kRunsAcross; item += share.of) {
      const Position at{0, item / kRunsAcross, item % kRunsAcross * kRunLength};
      if (at.col >= tile.cols) continue;
      const ValueRun run =
          load_values<decltype(code)>(tile.address(at), tile.col_stride, tile.cols - at.col);
      const double weight = job.row_weights.values[at.row];
      for (int i = 0; i < kRunLength; ++i)
        add_term(sum, weight * job.col_weights.values[at.col + i] * run.values[i]);
    }
    return sum;
  });
}

/// The second stage: a thread's share of a tile's sums.
AEGIS_HD BlockSums sum_tile(const ProductJob& job, const Tile& tile, Share share) {
  const ProductProblem& problem = job.ticket.problem;
  BlockSums sums;
  for (int64_t k = share.index; k < tile.depth.count; k += share.of) {
    const int64_t at = tile.depth.first + k;
    add_term(sums.product, job.a_sums[tile.a_band * problem.depth() + at] *
                               job.b_sums[tile.b_band * problem.depth() + at]);
  }
  const auto weigh = [&](const Matrices& whole) {
    return weigh_tile(job, whole.part(problem.origin(tile), 1, tile.rows.count, tile.cols.count),
                      share);
  };
  sums.addend = weigh(problem.addend);
  sums.stored = weigh(problem.out);
  return sums;
}

/// The third stage: what the tiles' records come to.
struct Standing {
  double worst_score = 0;
  int64_t worst = 0;
  uint32_t flagged = 0;
  uint32_t judged = 0;
  uint32_t not_judged = 0;

  AEGIS_HD void add(const Standing& other) {
    if (other.worst_score > worst_score) {
      worst_score = other.worst_score;
      worst = other.worst;
    }
    flagged += other.flagged;
    judged += other.judged;
    not_judged += other.not_judged;
  }
};

AEGIS_HD Standing rank_tiles(const ProductJob& job, Share share) {
  Standing standing;
  const int64_t tiles = job.ticket.problem.tiles();
  for (int64_t slot = share.index; slot < tiles; slot += share.of) {
    const TileRecord& record = job.records[slot];
    const bool judged = record.score != kNotJudged;
    if (record.exists) standing.add({record.score, slot, record.score > 1, judged, !judged});
  }
  return standing;
}

}  // namespace aegis
