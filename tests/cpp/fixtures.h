// Matrices, a plain kernel and a guard in a scratch folder.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <random>
#include <vector>

#include "aegis/matmul.h"
#include "core/json.h"
#include "sensors/matmul/kernels.h"

namespace aegis::testing {

class Matrix {
 public:
  Matrix(DType dtype, int64_t rows, int64_t cols)
      : memory_(rows * cols), view_(TensorView::dense(memory_.data(), dtype, {rows, cols})) {}

  /// Gaussian values.
  Matrix(DType dtype, int64_t rows, int64_t cols, uint64_t seed) : Matrix(dtype, rows, cols) {
    std::mt19937_64 generator(seed);
    std::normal_distribution<double> normal;
    set([&](Position /*at*/) { return normal(generator); });
  }

  template <typename Value>
  void set(Value value) {
    const Matrices m = matrices();
    for_each_position(m, [&](Position at) { store_value(m.address(at), m.dtype, value(at)); });
  }

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] Matrices matrices() const { return as_matrices(view_); }

 private:
  std::vector<double> memory_;
  TensorView view_;
};

/// Most of the tests' time goes here, so the sanitizers leave it alone.
[[gnu::no_sanitize("address", "undefined", "thread")]] inline float dot(const double* x,
                                                                        const double* y,
                                                                        int64_t length) {
  float sum = 0;
  for (int64_t k = 0; k < length; ++k) sum += static_cast<float>(x[k] * y[k]);
  return sum;
}

/// a * b in fp32, in order or backwards.
inline void multiply(const Matmul& call, bool backwards = false) {
  const Operands views = operands_of(call);
  const int64_t depth = views.a.cols;
  const auto lines_of = [&](const Matrices& operand) {
    std::vector<double> lines(operand.size());
    for_each_position(operand, [&](Position at) {
      const int64_t k = backwards ? depth - 1 - at.col : at.col;
      lines[(at.batch * operand.rows + at.row) * depth + k] = operand.value(at);
    });
    return lines;
  };
  const std::vector<double> rows = lines_of(views.a);
  const std::vector<double> cols = lines_of(views.b.transposed());
  for_each_position(views.out, [&](Position at) {
    const float sum = dot(rows.data() + (at.batch * views.out.rows + at.row) * depth,
                          cols.data() + (at.batch * views.out.cols + at.col) * depth, depth);
    store_value(views.out.address(at), views.out.dtype, sum);
  });
}

/// Options that check everything, in a folder that goes with the test.
class GuardTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string folder = ::testing::TempDir() + "aegis-XXXXXX";
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    options_.out = folder;
    options_.budget.reset();
  }
  void TearDown() override { std::filesystem::remove_all(options_.out); }

  Options& options() { return options_; }

 private:
  Options options_;
};

inline std::vector<Verdict> verdicts(Guard& guard) {
  guard.verify();
  std::vector<Verdict> all;
  for (const Finding& finding : guard.findings()) all.push_back(finding.verdict);
  return all;
}

}  // namespace aegis::testing
