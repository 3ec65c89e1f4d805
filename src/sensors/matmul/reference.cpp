#include "sensors/matmul/reference.h"

#include <algorithm>
#include <array>

#include "sensors/matmul/call.h"

namespace aegis {
namespace {

using Row = std::array<double, kBlock>;

struct Products {
  std::vector<Row> sum = std::vector<Row>(kBlock);
  /// The sum of the magnitudes of the terms.
  std::vector<Row> size = std::vector<Row>(kBlock);
  Row row_size{};
  Row col_size{};
};

Products multiply(const Matrices& a, const Matrices& b) {
  constexpr int64_t kDepth = 16;
  Products products;
  std::array<Row, kDepth> right{};
  for (int64_t first = 0; first < a.cols; first += kDepth) {
    const int64_t depth = std::min(kDepth, a.cols - first);
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < b.cols; ++j) {
        right[k][j] = b.value({0, first + k, j});
        products.col_size[j] += std::abs(right[k][j]);
      }
    }
    for (int64_t i = 0; i < a.rows; ++i) {
      Row& sum = products.sum[i];
      Row& size = products.size[i];
      for (int64_t k = 0; k < depth; ++k) {
        const double left = a.value({0, i, first + k});
        products.row_size[i] += std::abs(left);
#pragma omp simd
        for (int j = 0; j < kBlock; ++j) {
          sum[j] += left * right[k][j];
          size[j] += std::abs(left * right[k][j]);
        }
      }
    }
  }
  return products;
}

/// The worst error of the accumulation, as a share of the sum of the terms' magnitudes.
double relative_bound(DType dtype, DType output, const Arithmetic& arithmetic, double depth) {
  // Two units per term cover cuts toward zero and, in fp64, this reference's own error.
  double bound = std::expm1(2 * (depth + 16) * format_of(accumulator_of(dtype)).unit);
  if (dtype == DType::kFloat32) {
    // Libraries also take orders from the environment, so only a measured precision is believed.
    const int bits = arithmetic.measured ? arithmetic.fraction_bits : 7;
    if (bits < 23) bound += (1 + bound) * std::ldexp(2.1, -bits);
  }
  if (arithmetic.narrow_partial_sums)
    bound += std::expm1(std::clamp(depth / 32, 1.0, 1024.0) * format_of(output).unit);
  return bound;
}

}  // namespace

Reference::Reference(const Operands& block, const Ticket& ticket)
    : elements_(static_cast<size_t>(kBlock) * kBlock),
      largest_output_(format_of(block.out.dtype).max) {
  const Matmul& call = ticket.call;
  const DType dtype = block.a.dtype;
  const Format output = format_of(block.out.dtype);
  const Format accumulator = format_of(accumulator_of(dtype));
  const auto depth = static_cast<double>(block.a.cols);
  const double relative = relative_bound(dtype, block.out.dtype, ticket.arithmetic, depth);
  // A subnormal operand may count as zero. In fp16 it counts, but is aligned like a normal one.
  const double lost_operand =
      format_of(dtype).min_normal * (dtype == DType::kFloat16 ? relative : 1);
  // Some kernels round alpha, beta and both terms to the output's type before they add.
  const double rounding = output.unit * (has_epilogue(call) ? 4 : 1.01);
  const double underflow =
      (block.out.dtype == DType::kFloat16 ? output.quantum() : output.min_normal) *
      (ticket.arithmetic.narrow_partial_sums ? 4 + depth / 32 : 4);
  const bool rounds_early =
      ticket.arithmetic.narrow_partial_sums || (ticket.route == Route::kOwn && has_epilogue(call));
  const double largest_partial = rounds_early ? output.max : accumulator.max;

  const Products products = multiply(block.a, block.b);
  for_each_position(block.out, [&](Position at) {
    Element& element = elements_[index_in_block(at)];
    const double size = products.size[at.row][at.col];
    const double addend = block.addend.present() ? call.beta * block.addend.value(at) : 0;
    element.product = products.sum[at.row][at.col];
    element.product_bound = relative * size +
                            lost_operand * (products.row_size[at.row] + products.col_size[at.col]) +
                            2 * depth * accumulator.min_normal;
    element.output = call.alpha * element.product + addend;
    const double terms =
        std::abs(call.alpha) * (std::abs(element.product) + element.product_bound) +
        std::abs(addend);
    element.output_bound = std::abs(call.alpha) * element.product_bound + rounding * terms +
                           underflow * std::max(1.0, std::abs(call.beta));
    // Alpha may be applied to the terms, to partial sums or to the whole.
    const double largest =
        std::max(1.0, std::abs(call.alpha)) * (size + element.product_bound) + std::abs(addend);
    element.anything_goes = !(largest * (1 + rounding) < largest_partial);
  });
}

BlockMask Reference::wrong(const Matrices& out, const Matrices& accumulator) const {
  BlockMask mask;
  for_each_position(out, [&](Position at) {
    const Element& element = elements_[index_in_block(at)];
    if (element.anything_goes) return;
    const double value = out.value(at);
    const bool overflowed =
        std::isinf(value) &&
        std::copysign(1.0, value) * element.output + element.output_bound >= largest_output_;
    const bool out_right = overflowed || std::abs(value - element.output) <= element.output_bound;
    const bool accumulator_right =
        !accumulator.present() ||
        std::abs(accumulator.value(at) - element.product) <= element.product_bound;
    mask[index_in_block(at)] = !out_right || !accumulator_right;
  });
  return mask;
}

}  // namespace aegis
