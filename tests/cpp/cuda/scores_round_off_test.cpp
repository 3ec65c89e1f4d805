// The tolerance for dQ against the model of Hopper's accumulators, whose cuts the emulator lacks.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>

#include "backend/cuda/scores/params.h"
#include "preflight/host_matrices.h"
#include "sensors/matmul/tensor_core.h"
#include "sensors/scores/judge.h"

namespace aegis::gpu::flash {
namespace {

/// Changes a Gaussian element of Q, K, V or dO.
using Distortion = std::function<double(attention::Part, int64_t row, int64_t col, double value)>;

/// One causal head group, with rows of queries in the order in which dK takes them: last first.
class ModelledGroup {
 public:
  static constexpr int64_t kWidth = 32;

  ModelledGroup(DType dtype, int64_t tokens, int64_t heads, const Distortion& distort)
      : tokens_(tokens),
        heads_(heads),
        q_(Matrices::dense(nullptr, dtype, 1, tokens * heads, kWidth)),
        k_(Matrices::dense(nullptr, dtype, 1, tokens, kWidth)),
        grad_scores_(Matrices::dense(nullptr, dtype, 1, tokens * heads, tokens)) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed,cert-*)
    std::normal_distribution<double> gaussian;
    const auto draw = [&](attention::Part part, int64_t rows) {
      std::vector<double> values(rows * kWidth);
      for (int64_t i = 0; i < rows * kWidth; ++i)
        values[i] = distort(part, i / kWidth, i % kWidth, gaussian(random));
      return values;
    };
    const auto q = draw(attention::kQ, tokens * heads);
    const auto k = draw(attention::kK, tokens);
    store(q_.view(), q);
    store(k_.view(), k);
    const auto v = draw(attention::kV, tokens);
    store(grad_scores_.view(), grad_scores(q, k, v, draw(attention::kDO, tokens * heads)));
  }

  /// The worst channel's residual over its tolerance.
  [[nodiscard]] double score() const {
    scores::Ticket ticket{.problem = {}, .arithmetic = kArithmetic};
    Problem& problem = ticket.problem;
    problem.parts[attention::kQ].dtype = q_.view().dtype;
    problem.heads = heads_;
    problem.kv_heads = 1;
    problem.value_width = kWidth;
    const Group group{.queries = tokens_, .keys = tokens_};
    const attention::Weights<double> weights(problem, group, scores::rounding_of(problem.dtype()));

    const Matrices& ds = grad_scores_.view();
    const std::vector<float> dk = TensorCore::hopper().multiply(ds.transposed(), q_.view());
    std::vector<float> dq(ds.rows * kWidth);
    for (int64_t first = 0; first < tokens_; first += kTile) {
      const auto part =
          TensorCore::hopper().multiply(ds.part({0, 0, first}, 1, ds.rows, kTile),
                                        k_.view().part({0, first, 0}, 1, kTile, kWidth));
      std::ranges::transform(dq, part, dq.begin(), std::plus{});
    }
    double sums[kWidth][attention::kSums] = {};
    for_each_position(k_.view(), [&](Position at) {
      attention::add_key<double>(sums[at.col], 1, weights, k_.view().value(at),
                                 kScale * dk[at.row * kWidth + at.col], 0, 0);
    });
    for_each_position(q_.view(), [&](Position at) {
      attention::add_query<double>(sums[at.col], 1, weights, {weights, 0, 0, 0},
                                   q_.view().value(at), kScale * dq[at.row * kWidth + at.col], 0,
                                   0);
    });
    const double tolerance = scores::tolerance_of(attention::kQueries, ticket, group);
    double worst = 0;
    for (const double* channel : sums)
      worst = fmax(worst, scores::channel_score(channel, 1, attention::kQueries, tolerance));
    return worst;
  }

 private:
  using Values = std::vector<double>;
  static constexpr double kScale = 0.125;

  static void store(const Matrices& to, const Values& values) {
    for_each_position(to, [&](Position at) {
      store_value(to.address(at), to.dtype, values[at.row * to.cols + at.col]);
    });
  }

  [[nodiscard]] Values grad_scores(const Values& q, const Values& k, const Values& v,
                                   const Values& grad_out) const {
    const auto dot = [](const double* a, const double* b) {
      return std::transform_reduce(a, a + kWidth, b, 0.0);
    };
    Values all(tokens_ * heads_ * tokens_);
    for (int64_t row = 0; row < tokens_ * heads_; ++row) {
      const int64_t seen = tokens_ - row / heads_;
      Values p(seen);
      Values dp(seen);
      for (int64_t key = 0; key < seen; ++key) {
        p[key] = kScale * dot(&q[row * kWidth], &k[key * kWidth]);
        dp[key] = dot(&grad_out[row * kWidth], &v[key * kWidth]);
      }
      const double top = std::ranges::max(p);
      for (double& weight : p) weight = std::exp(weight - top);
      const double sum = std::reduce(p.begin(), p.end());
      const double level = std::transform_reduce(p.begin(), p.end(), dp.begin(), 0.0) / sum;
      for (int64_t key = 0; key < seen; ++key)
        all[row * tokens_ + key] = p[key] / sum * (dp[key] - level);
    }
    return all;
  }

  int64_t tokens_;
  int64_t heads_;
  HostMatrices q_;
  HostMatrices k_;
  HostMatrices grad_scores_;
};

TEST(ScoresRoundOff, HoppersCutsStayWithinTheToleranceForDq) {
  using attention::kDO, attention::kK, attention::kQ;
  using Index = int64_t;
  const std::pair<const char*, Distortion> cases[] = {
      {"Gaussian", [](auto, Index, Index, double x) { return x; }},
      {"sharp", [](auto part, Index, Index, double x) { return part == kQ ? 12 * x : x; }},
      {"offset", [](auto part, Index, Index, double x) { return x + (part == kK ? 10 : 3); }},
      {"sink",
       [](auto part, Index row, Index col, double x) {
         return col > 0 ? x : part == kQ ? 8 + x : part == kK && row == 0 ? 12 : x / 8;
       }},
      {"last token only",
       [](auto part, Index row, Index, double x) {
         return part != kDO ? x + 1 : row == 0 ? x : 0x1p-24 * (x + 1);
       }},
      {"tiny gradient",
       [](auto part, Index, Index, double x) { return part == kDO ? 1e-5 * x : x; }},
  };
  for (const auto& [name, distortion] : cases) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16})
      EXPECT_LT(ModelledGroup(dtype, 256, 2, distortion).score(), 0.25) << name;
  }
}

}  // namespace
}  // namespace aegis::gpu::flash
