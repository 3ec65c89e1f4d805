#include "backend/cpu/matmul/sums.h"

#include <array>
#include <memory>
#include <numeric>

#include "backend/cpu/matmul/wide.h"
#include "backend/cpu/parallel.h"
#include "sensors/matmul/drift.h"

namespace aegis::cpu {
namespace {

/// The output is worked through in tiles of this many blocks, a strip of rows at a time, so that
/// the passes over a strip find it in the first-level cache.
constexpr int kTileBlocks = 8;
constexpr int64_t kStripRows = 4;

bool rows_contiguous(const Matrices& m) { return m.col_stride == 1 || m.cols == 1; }

/// Operand sums are taken with weights scaled up, to keep them clear of the subnormal range, and
/// again with weights scaled down if that overflows.
constexpr float kUp = 0x1p24F;
constexpr float kDown = 0x1p-9F;

Weights scaled(Weights weights, float factor) {
  for (float& weight : weights.values) weight *= factor;
  return weights;
}

Sum unscaled(Sum product, double left, double right) {
  const double factor = left * right;
  return {product.value / factor, product.energy / factor / factor};
}

/// The weighted sums of each band of `kBlock` rows of an operand, for every k.
class BandSums {
 public:
  /// `operand` has k along its rows: A, or B transposed.
  BandSums(const Matrices& operand, const Weights& weights, const Arithmetic& arithmetic,
           const Passes& passes)
      : operand_(operand),
        weights_(scaled(weights, kUp)),
        arithmetic_(arithmetic),
        passes_(passes),
        real_(size_of(accumulator_of(operand.dtype))),
        sums_(std::make_unique_for_overwrite<std::byte[]>(operand.batch * operand.block_rows() *
                                                          operand.cols * real_)) {}

  /// Pieces are `kBlock` rows of memory, so that each is read as one stream.
  [[nodiscard]] int64_t pieces() const { return operand_.batch * pieces_per_matrix(); }

  void compute(int64_t piece) const {
    const int64_t batch = piece / pieces_per_matrix();
    const int64_t first = piece % pieces_per_matrix() * kBlock;
    if (rows_contiguous(operand_)) {
      sum(operand_.row_band({batch, first, 0}), weights_, band(batch, first));
    } else {
      sum(operand_.col_band({batch, 0, first}), weights_, band(batch, 0) + first * real_);
    }
  }

  [[nodiscard]] std::byte* band(int64_t batch, int64_t row) const {
    return sums_.get() + (batch * operand_.block_rows() + row / kBlock) * operand_.cols * real_;
  }

  /// Part of one band again, scaled down if it overflows. Returns the scale.
  float sum_in_range(int64_t batch, int64_t row, int64_t first, int64_t count, void* sums) const {
    const Matrices part = operand_.part({batch, row, first}, 1, kBlock, count);
    sum(part, weights_, sums);
    if (is_finite(passes_.dot(sums, sums, part.cols, part.dtype).value)) return kUp;
    sum(part, scaled(weights_, kDown / kUp), sums);
    return kDown;
  }

 private:
  [[nodiscard]] int64_t pieces_per_matrix() const {
    return rows_contiguous(operand_) ? operand_.block_rows() : operand_.block_cols();
  }

  void sum(const Matrices& part, const Weights& weights, void* sums) const {
    const Subnormals subnormals(arithmetic_.flushes);
    if (rows_contiguous(operand_)) {
      passes_.sum_columns(part, weights.values, arithmetic_.rounding, sums);
    } else {
      passes_.sum_rows(part.transposed(), weights.values, arithmetic_.rounding, sums,
                       operand_.cols);
    }
  }

  Matrices operand_;
  Weights weights_;
  const Arithmetic& arithmetic_;
  const Passes& passes_;
  int real_;
  std::unique_ptr<std::byte[]> sums_;
};

class Summer {
 public:
  Summer(const Job& job, const Passes& passes)
      : job_(job),
        passes_(passes),
        s_(weights_for(job.ticket.row_weights)),
        t_(weights_for(job.ticket.col_weights)),
        drift_(job.ticket.arithmetic, job.operands.a.cols),
        left_(job.operands.a, s_, job.ticket.arithmetic, passes),
        right_(job.operands.b.transposed(), t_, job.ticket.arithmetic, passes) {}

  std::vector<BlockSums> run() {
    const auto& [a, b, addend, out, accumulator] = job_.operands;
    std::vector<BlockSums> sums(out.blocks());
    if (job_.goal != Job::Goal::kCompute) {
      parallel_for(left_.pieces(), a.size(), [&](int64_t piece) { left_.compute(piece); });
      parallel_for(right_.pieces(), b.size(), [&](int64_t piece) { right_.compute(piece); });
    }
    const int64_t tiles_per_band = ceil_div(out.block_cols(), kTileBlocks);
    parallel_for(out.batch * out.block_rows() * tiles_per_band, out.size(), [&](int64_t tile) {
      const int64_t first =
          tile / tiles_per_band * out.block_cols() + tile % tiles_per_band * kTileBlocks;
      sum_tile(out.block_position(first), &sums[first]);
    });
    return sums;
  }

 private:
  using Partials = std::array<Partial, kTileBlocks>;

  void spoil(const Matrices& strip, Position from, Fault::Stage stage) const {
    if (job_.fault.stage != stage) return;
    const Position origin{job_.origin.batch + from.batch, job_.origin.row + from.row, from.col};
    for_each_position(strip, [&](Position at) { job_.fault.spoil(strip, origin, at); });
  }

  void sum_tile(Position from, BlockSums* sums) const {
    const auto& [a, b, addend, out, accumulator] = job_.operands;
    const Matrices tile = out.part(from, 1, kBlock, int64_t{kTileBlocks} * kBlock);
    Partials of_addend;
    Partials of_accumulator;
    Partials of_out;
    for (int64_t row = 0; row < tile.rows; row += kStripRows) {
      const Position start{from.batch, from.row + row, from.col};
      const auto strip = [&](const Matrices& m) { return m.part(start, 1, kStripRows, tile.cols); };
      const auto add = [&](const Matrices& m, Partials& partials) {
        if (m.present() && rows_contiguous(m))
          passes_.add_to_blocks(strip(m), s_.values + row, t_.values, 1, partials.data());
      };
      if (accumulator.present()) {
        spoil(strip(accumulator), start, Fault::Stage::kAccumulator);
        round_into_output(strip(accumulator), strip(addend), strip(out),
                          static_cast<float>(job_.ticket.call.alpha),
                          static_cast<float>(job_.ticket.call.beta));
        spoil(strip(out), start, Fault::Stage::kStore);
      }
      if (job_.goal == Job::Goal::kCompute) continue;
      add(accumulator, of_accumulator);
      add(addend, of_addend);
      add(out, of_out);
    }
    if (job_.goal == Job::Goal::kCompute) return;
    for (int64_t i = 0; i < tile.block_cols(); ++i) {
      const Position at{from.batch, from.row, from.col + i * kBlock};
      sums[i] = {product(at), finish(addend, at, of_addend[i]),
                 finish(accumulator, at, of_accumulator[i]), finish(out, at, of_out[i])};
    }
  }

  /// Of the operand sums for `count` values of k, from `first` on.
  [[nodiscard]] Sum dot(const void* x, const void* y, int64_t first, int64_t count) const {
    const DType dtype = job_.operands.a.dtype;
    if (!drift_.present()) return passes_.dot(x, y, count, dtype);
    // No CPU drifts. This is for the model of a tensor core, whose accumulators are fp32.
    Sum sum;
    for (int64_t k = 0; k < count; ++k) {
      const double term = double{static_cast<const float*>(x)[k]} * static_cast<const float*>(y)[k];
      sum.value += term * drift_.gain(static_cast<double>(first + k));
      sum.energy += term * term;
    }
    return sum;
  }

  [[nodiscard]] Sum product(Position at) const {
    const Matrices& a = job_.operands.a;
    Sum sum = dot(left_.band(at.batch, at.row), right_.band(at.batch, at.col), 0, a.cols);
    if (is_finite(sum.energy) || a.dtype == DType::kFloat16) return unscaled(sum, kUp, kUp);
    constexpr int64_t kChunk = 512;

    sum = {};
    for (int64_t first = 0; first < a.cols && is_finite(sum.energy); first += kChunk) {
      double x[kChunk];
      double y[kChunk];
      const float left = left_.sum_in_range(at.batch, at.row, first, kChunk, x);
      const float right = right_.sum_in_range(at.batch, at.col, first, kChunk, y);
      const Sum part = unscaled(dot(x, y, first, least(kChunk, a.cols - first)), left, right);
      sum = {sum.value + part.value, sum.energy + part.energy};
    }
    return sum;
  }

  [[nodiscard]] Sum scaled_sum(const Matrices& m, Position at, float scale) const {
    Partial partial;
    if (rows_contiguous(m)) {
      passes_.add_to_blocks(m.block(at), s_.values, t_.values, scale, &partial);
    } else {
      passes_.add_to_blocks(m.block(at).transposed(), t_.values, s_.values, scale, &partial);
    }
    const Sum sum = passes_.total(partial, m.dtype);
    return {sum.value / scale, sum.energy / scale / scale};
  }

  /// Squares leave the range of fp32 long before the values do, and are then taken again, scaled.
  [[nodiscard]] Sum finish(const Matrices& m, Position at, const Partial& partial) const {
    if (!m.present()) return {};
    const Sum sum = rows_contiguous(m) ? passes_.total(partial, m.dtype) : scaled_sum(m, at, 1);
    if (m.dtype == DType::kFloat16 || m.dtype == DType::kFloat64) return sum;
    if (!is_finite(sum.energy)) return scaled_sum(m, at, 0x1p-80F);
    return sum.energy < 0x1p-90 ? scaled_sum(m, at, 0x1p96F) : sum;
  }

  const Job& job_;
  const Passes& passes_;
  const Weights& s_;
  const Weights& t_;
  Drift drift_;
  BandSums left_;
  BandSums right_;
};

/// For each k, the sum of the weighted squares in one band of A, or of B transposed.
std::vector<double> band_energies(const Matrices& band, const Weights& weights) {
  std::vector<double> energies(band.cols);
  for_each_position(band, [&](Position at) {
    const double term = band.value(at) * weights.values[at.row];
    energies[at.col] += term * term;
  });
  return energies;
}

}  // namespace

std::vector<BlockSums> sum_blocks(const Job& job, const Passes& passes) {
  return Summer(job, passes).run();
}

double score_block(const Job& job, int64_t index, BlockSums& sums) {
  const Ticket& ticket = job.ticket;
  const double estimate = score(sums, ticket.tolerance);
  if (estimate <= 1 || !is_finite(estimate)) return estimate;
  const Operands block = block_of(job.operands, job.operands.out.block_position(index));
  const auto left = band_energies(block.a, weights_for(ticket.row_weights));
  const auto right = band_energies(block.b.transposed(), weights_for(ticket.col_weights));
  const double energy = std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
  if (is_finite(energy)) sums.product.energy = std::max(sums.product.energy, energy);
  return score(sums, ticket.tolerance);
}

}  // namespace aegis::cpu
