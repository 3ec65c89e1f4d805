#include "sensors/matmul/tensor_core.h"

#include <algorithm>

namespace aegis {
namespace {

constexpr double kLeastFp32 = 0x1p-126;
/// Stands for the scale of a step whose terms are all zero.
constexpr double kLeastScale = 0x1p-400;
/// Columns that are worked on together, so that the loops over them become vector code.
constexpr int kLanes = 32;

/// The power of two that a format whose least normal number is `least` aligns the value by.
inline double scale_of(double value, double least) {
  const auto power = bits_as<double>(bits_as<uint64_t>(value) & 0x7FF0'0000'0000'0000);
  return value == 0 ? 0 : power < least ? least : power;
}

/// Toward zero. Every value that is cut is below 2^27.
inline double truncated(double value) { return static_cast<int32_t>(value); }

/// The operands of one step, padded with zeros. Each line of `kLanes` belongs to one k.
struct Slice {
  std::vector<double> values;
  std::vector<double> scales;

  /// Rows of `m`, from column `first` on.
  void decode(const Matrices& m, int64_t first, int step) {
    const double least = format_of(m.dtype).min_normal;
    values.assign(round_up(m.rows, kLanes) * step, 0);
    scales.assign(values.size(), 0);
    for_each_position(m.part({0, 0, first}, 1, m.rows, step), [&](Position at) {
      const int64_t index = start_of(at.row, step) + at.col * kLanes;
      values[index] = m.value({0, at.row, first + at.col});
      scales[index] = scale_of(values[index], least);
    });
  }

  static int64_t start_of(int64_t row, int step) {
    return row / kLanes * kLanes * step + row % kLanes;
  }
};

/// One step for one row and `kLanes` columns, whose operands start at `row` and `col`.
[[gnu::always_inline]] inline void add_step(const TensorCore& core, const Slice& rows, int64_t row,
                                            const Slice& cols, int64_t col, float* accumulators) {
  double before[kLanes];
  double top[kLanes];
  double to_grid[kLanes];
  double units[kLanes];
  for (int j = 0; j < kLanes; ++j) {
    before[j] = is_finite(accumulators[j]) ? accumulators[j] : 0;
    top[j] = scale_of(before[j], kLeastFp32) + kLeastScale;
  }
  for (int64_t k = 0; k < int64_t{core.step} * kLanes; k += kLanes) {
    const double left = rows.scales[row + k];
    const double* right = &cols.scales[col + k];
#pragma omp simd
    for (int j = 0; j < kLanes; ++j) top[j] = left * right[j] > top[j] ? left * right[j] : top[j];
  }
  const auto grid = static_cast<double>(1 << core.fraction_bits);
#pragma omp simd
  for (int j = 0; j < kLanes; ++j) {
    to_grid[j] = grid / top[j];
    units[j] = truncated(before[j] * to_grid[j]);
  }
  for (int64_t k = 0; k < int64_t{core.step} * kLanes; k += kLanes) {
    const double left = rows.values[row + k];
    const double* right = &cols.values[col + k];
#pragma omp simd
    for (int j = 0; j < kLanes; ++j) units[j] += truncated(left * right[j] * to_grid[j]);
  }
  for (int j = 0; j < kLanes; ++j) {
    const double sum = units[j] / to_grid[j];
    const double last_bit = (scale_of(sum, kLeastFp32) + kLeastScale) * 0x1p-23;
    const auto after = static_cast<float>(truncated(sum / last_bit) * last_bit);
    accumulators[j] = is_finite(accumulators[j]) ? after : accumulators[j];
  }
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void add_step_with_avx2(const TensorCore& core, const Slice& rows,
                                                int64_t row, const Slice& cols, int64_t col,
                                                float* accumulators) {
  add_step(core, rows, row, cols, col, accumulators);
}
#endif

auto* fastest_step() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return add_step_with_avx2;
#endif
  return add_step;
}

}  // namespace

std::vector<float> TensorCore::multiply(const Matrices& a, const Matrices& b) const {
  const int64_t width = round_up(b.cols, kLanes);
  std::vector<float> padded(a.rows * width);
  auto* const add = fastest_step();
  Slice rows;
  Slice cols;
  for (int64_t first = 0; first < a.cols; first += step) {
    rows.decode(a, first, step);
    cols.decode(b.transposed(), first, step);
    for (int64_t col = 0; col < width; col += kLanes) {
      for (int64_t row = 0; row < a.rows; ++row) {
        add(*this, rows, Slice::start_of(row, step), cols, Slice::start_of(col, step),
            &padded[row * width + col]);
      }
    }
  }
  std::vector<float> result(a.rows * b.cols);
  for (int64_t row = 0; row < a.rows; ++row)
    std::copy_n(&padded[row * width], b.cols, &result[row * b.cols]);
  return result;
}

}  // namespace aegis
