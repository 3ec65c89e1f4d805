#include "backend/cpu/parallel.h"
#include "sensors/product/evidence.h"

namespace aegis {
namespace {

struct RunSums {
  double values[kRunLength] = {};
};

/// For each depth of a band that is one run deep, the weighted sum over its lines.
template <typename Code>
RunSums weigh_lines(const Factor& band, const Weights& weights) {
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
    for (int k = 0; k < kRunLength; ++k) {
      if (k >= shape.cols) continue;
      const ValueRun run =
          load_values<Code>(data + line + k * shape.col_stride, 1, shape.rows - line);
      for (int i = 0; i < kRunLength; ++i) sums.values[k] += factors[i] * run.values[i];
    }
  }
  return sums;
}

double* band_sums(const ProductJob& job, Split side, int64_t slot) {
  const ProductProblem& problem = job.ticket.problem;
  return static_cast<double*>(job.band_sums) + problem.band_index(side, slot) * problem.depth();
}

/// The first stage has one item for each run of each band of both operands.
int64_t band_items(const ProductProblem& problem) {
  return problem.all_bands() * problem.slices(kRunLength);
}

void sum_band_item(const ProductJob& job, int64_t item) {
  const ProductProblem& problem = job.ticket.problem;
  int64_t slot = item / problem.slices(kRunLength);
  const bool left = slot < problem.bands(Split::kRows);
  if (!left) slot -= problem.bands(Split::kRows);
  const Split side = left ? Split::kRows : Split::kCols;
  const Stretch lines = problem.band(side, slot);
  const Stretch run = problem.slice(item % problem.slices(kRunLength), kRunLength);
  if (lines.count <= 0 || run.count <= 0) return;

  const int64_t group = problem.split == Split::kDepth ? run.group : lines.group;
  const Factor band =
      problem.factor(side).part({group, lines.first, run.first}, lines.count, run.count);
  const Weights& weights = left ? job.row_weights : job.col_weights;
  const RunSums sums =
      band.with_code([&](auto code) { return weigh_lines<decltype(code)>(band, weights); });
  double* target = band_sums(job, side, slot) + run.first;
  for (int k = 0; k < kRunLength; ++k) {
    if (k < run.count) target[k] = sums.values[k];
  }
}

void add_term(Sum& sum, double term) {
  sum.value += term;
  sum.energy += term * term;
}

/// The weighted sum of one tile of the output or of the addend.
Sum weigh_tile(const ProductJob& job, const Matrices& tile) {
  if (!tile.present()) return {};
  return Factor{tile}.with_code([&](auto code) {
    Sum total;
    for (int64_t col = 0; col < tile.cols; col += kRunLength) {
      RunSums values;
      RunSums energies;
      for (int64_t row = 0; row < tile.rows; ++row) {
        const ValueRun run = load_values<decltype(code)>(tile.address({0, row, col}),
                                                         tile.col_stride, tile.cols - col);
        for (int i = 0; i < kRunLength; ++i) {
          const double term = double{job.row_weights.values[row]} * run.values[i];
          values.values[i] += term;
          energies.values[i] += term * term;
        }
      }
      for (int i = 0; i < kRunLength; ++i) {
        const double weight = job.col_weights.values[col + i];
        total.value += weight * values.values[i];
        total.energy += weight * weight * energies.values[i];
      }
    }
    return total;
  });
}

/// The second stage.
BlockSums sum_tile(const ProductJob& job, const Tile& tile) {
  const ProductProblem& problem = job.ticket.problem;
  BlockSums sums;
  for (int64_t k = tile.depth.first; k < tile.depth.first + tile.depth.count; ++k) {
    add_term(sums.product, band_sums(job, Split::kRows, tile.a_band)[k] *
                               band_sums(job, Split::kCols, tile.b_band)[k]);
  }
  sums.addend = weigh_tile(job, problem.block_of(problem.addend, tile));
  sums.stored = weigh_tile(job, problem.block_of(problem.out, tile));
  return sums;
}

class CpuProductKernels final : public ProductKernels {
 public:
  [[nodiscard]] size_t band_bytes(const ProductProblem& problem) const override {
    return problem.depth() * sizeof(double);
  }

  void run(const ProductJob& job, Stream /*stream*/) override {
    const ProductProblem& problem = job.ticket.problem;
    cpu::parallel_for(band_items(problem), problem.a.values.size() + problem.b.values.size(),
                      [&](int64_t item) { sum_band_item(job, item); });
    cpu::parallel_for(problem.tiles(), problem.out.size(), [&](int64_t slot) {
      const Tile tile = problem.tile(slot);
      const BlockSums sums = tile.exists() ? sum_tile(job, tile) : BlockSums{};
      job.records[slot] = {sums, score(sums, job.ticket.tolerance), tile.exists()};
    });
    const Standing standing = rank_tiles(job, {});
    const Outbox::Claim claim = conclude_job(job, standing);
    if (claim.letter == nullptr) return;
    const ProductFlag flag = flag_for(job, standing);
    if (claim.evidence != nullptr) copy_evidence(problem, flag.tile, claim.evidence, {});
    Outbox::post(claim, flag);
  }

  void copy(const Factor& to, const Factor& from, Stream /*stream*/) override {
    copy_factor(to, from, {});
  }
};

}  // namespace

std::unique_ptr<ProductKernels> make_cpu_product_kernels() {
  return std::make_unique<CpuProductKernels>();
}

}  // namespace aegis
