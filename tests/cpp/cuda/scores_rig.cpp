#include "scores_rig.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace aegis::emulator {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)
using scores::Axis;

std::vector<double> values_of(const Matrices& view) {
  std::vector<double> values;
  for_each_position(view, [&](Position at) { values.push_back(view.value(at)); });
  return values;
}

/// All of a group's tensors in fp64, row-major.
std::array<std::vector<double>, kParts> reference(const GroupViews& views, double scale,
                                                  bool causal) {
  std::array<std::vector<double>, kParts> t;
  for (int part = 0; part < kParts; ++part)
    t[part] = part < kBias ? values_of(views[part]) : std::vector<double>(views[part].size());
  const int64_t width = views[kQ].cols;
  const auto row = [&](int part, int64_t index) { return &t[part][index * width]; };
  const auto dot = [&](double* a, double* b) { return std::inner_product(a, a + width, b, 0.0); };
  const auto add = [&](double* to, double factor, const double* from) {
    for (int64_t c = 0; c < width; ++c) to[c] += factor * from[c];
  };
  for (int64_t i = 0; i < views[kLse].size(); ++i) {
    const int64_t keys = causal ? least(views[kK].rows, i % views[kQ].rows + 1) : views[kK].rows;
    std::vector<double> p(keys);
    for (int64_t j = 0; j < keys; ++j) p[j] = std::exp(scale * dot(row(kQ, i), row(kK, j)));
    const double sum = std::accumulate(p.begin(), p.end(), 0.0);
    t[kLse][i] = std::log(sum);
    for (int64_t j = 0; j < keys; ++j) add(row(kO, i), p[j] /= sum, row(kV, j));
    const double level = dot(row(kDO, i), row(kO, i));
    for (int64_t j = 0; j < keys; ++j) {
      const double ds = scale * p[j] * (dot(row(kDO, i), row(kV, j)) - level);
      add(row(kDV, j), p[j], row(kDO, i));
      add(row(kDK, j), ds, row(kQ, i));
      add(row(kDQ, i), ds, row(kK, j));
    }
  }
  return t;
}

uint64_t input_print(const Matrices& view, int64_t head, int64_t from, int64_t to) {
  uint64_t print = 0;
  for (int64_t row = from; row < least(to, view.rows); ++row) {
    for (int pair = 0; pair < view.cols / 2; ++pair) {
      print += scores::input_term(*static_cast<uint32_t*>(view.address({head, row, 2 * pair})),
                                  pair, row);
    }
  }
  return print;
}

}  // namespace

void ScoresRig::make(const Shape& shape) {
  fused_ = scores::make_cuda_kernels(*backend_, host_);
  shape_ = shape;
  problem_ = {};
  problem_.batch = shape.batch;
  problem_.heads = shape.heads;
  problem_.kv_heads = shape.kv_heads;
  problem_.queries = shape.queries;
  problem_.keys = shape.keys;
  problem_.width = problem_.value_width = shape.width;
  problem_.rule.scale = 1 / std::sqrt(static_cast<double>(shape.width));
  problem_.rule.right = shape.causal ? 0 : -1;
  if (!shape.query_starts.empty()) {
    problem_.packing = {shape_.query_starts.data(), shape_.key_starts.data(),
                        std::ssize(shape.query_starts) - 1};
  }
  for (int part = 0; part < kParts; ++part) {
    if (part == kBias) continue;
    const bool by_key = attention::Problem::by_key(part);
    const int64_t heads = by_key ? shape.kv_heads : shape.heads;
    const int64_t rows = by_key ? shape.keys : shape.queries;
    const double scale = part < kO ? 2 : NAN;
    Matrices& m = whole_[part];
    if (part == kLse) {
      m = matrices(DType::kFloat32, shape.batch, heads, rows, Layout::kRows, scale);
      problem_.parts[part] = {m.data, m.dtype, {m.batch_stride, m.row_stride, 1, 1}};
    } else {
      m = matrices(shape.dtype, shape.batch, rows, heads * shape.width, Layout::kRows, scale);
      problem_.parts[part] = {m.data, m.dtype, {m.batch_stride, shape.width, m.row_stride, 1}};
    }
  }
}

void ScoresRig::forward(scores::Draw draw, const scores::Strike& strike) {
  ledger_words_.assign(scores::Ledger::words(problem_), 0);
  ledger_ = scores::Ledger::at(ledger_words_.data(), problem_);
  fused_->forward({{problem_, draw, strike}, draw.any() ? ledger_ : scores::Ledger{}}, nullptr);
}

void ScoresRig::backward(scores::Draw draw, const scores::Strike& strike) {
  backward_prints_.assign(scores::Ledger::slots(problem_), 0);
  sums_.assign(problem_.groups() * kSums * problem_.width, 0);
  notes_.assign(problem_.groups(), 0);
  scores::Backward call{{problem_, draw, strike}};
  if (draw.any()) call = {call, backward_prints_.data(), sums_.data(), notes_.data()};
  fused_->backward(call, nullptr);
}

std::optional<scores::Flag> ScoresRig::judge(scores::Draw draw) {
  std::vector<scores::Assessment> assessments(problem_.groups());
  scores::Judgement judgement;
  judgement.ticket.problem = problem_;
  judgement.ticket.arithmetic = fused_->arithmetic();
  judgement.draw = draw;
  judgement.ledger = ledger_;
  judgement.scores = backward_prints_.data();
  judgement.sums = sums_.data();
  judgement.notes = notes_.data();
  judgement.assessments = assessments.data();
  judgement.outbox = backend_->outbox();
  const int before = letters();
  fused_->judge(judgement, nullptr);
  if (letters() == before) return std::nullopt;
  scores::Flag flag;
  memcpy(&flag, backend_->outbox().memory->letters[before].body, sizeof flag);
  return flag;
}

void ScoresRig::expect_right_results() const {
  int64_t written[kParts] = {};
  for (int64_t index = 0; index < problem_.groups(); ++index) {
    if (problem_.group(index).queries == 0) continue;
    const GroupViews views = problem_.views(problem_.group(index));
    const auto wanted = reference(views, problem_.rule.scale, shape_.causal);
    for (int part = kO; part < kParts; ++part) {
      const std::vector<double> got = values_of(views[part]);
      double error = 0;
      double worst = 0;
      double energy = 0;
      double largest = 0;
      for (size_t i = 0; i < got.size(); ++i) {
        error += std::pow(got[i] - wanted[part][i], 2);
        worst = std::max(worst, std::abs(got[i] - wanted[part][i]));
        energy += std::pow(wanted[part][i], 2);
        largest = std::max(largest, std::abs(wanted[part][i]));
      }
      // With one key, dQ and dK are zero but for the round-off of fp32.
      const double unit = part == kLse ? 0x1p-21 : format_of(shape_.dtype).unit;
      const double floor = 1e-5 * std::sqrt(static_cast<double>(got.size()));
      EXPECT_LT(std::sqrt(error), unit * std::sqrt(energy) + floor) << part << " of " << index;
      EXPECT_LT(worst, 3 * unit * largest + floor) << part << " of " << index;
      written[part] += std::ssize(got);
    }
  }
  for (int part = kO; part < kParts; ++part) {
    const auto finite = [](double value) { return std::isfinite(value); };
    EXPECT_EQ(std::ranges::count_if(values_of(whole_[part]), finite), written[part]) << part;
  }
  EXPECT_TRUE(gaps_intact());
}

void ScoresRig::expect_right_prints() const {
  std::vector<uint64_t> words(ledger_words_.size());
  const scores::Ledger wanted = scores::Ledger::at(words.data(), problem_);
  for (int64_t index = 0; index < problem_.groups(); ++index) {
    const Group group = problem_.group(index);
    if (group.queries == 0) continue;
    const Matrices q = view(kQ, index);
    Matrices k = view(kK, index);
    k.batch_stride = 0;
    wanted.keys[index] = input_print(k, 0, 0, k.rows);
    for_each_position(view(kLse, index), [&](Position at) {
      const int64_t slot = scores::Ledger::slot(problem_, group, group.kv_head * q.batch + at.batch,
                                                at.row / scores::kBlockQueries);
      wanted.queries[slot] += input_print(q, at.batch, at.row, at.row + 1);
      for (; at.col < (shape_.causal ? least(k.rows, at.row + 1) : k.rows); ++at.col) {
        const auto score = static_cast<float>(accumulator_at(q, k.transposed(), at));
        wanted.scores[slot] += bits_as<uint32_t>(score) * scores::weight<Axis::kQuery>(at.row) *
                               scores::weight<Axis::kKey>(at.col);
      }
    });
  }
  EXPECT_EQ(ledger_words_, words);
  words.resize(backward_prints_.size());
  EXPECT_EQ(backward_prints_, words);
}

std::vector<uint64_t> ScoresRig::bits_of(std::initializer_list<int> parts) const {
  std::vector<uint64_t> bits;
  for (const int part : parts)
    for_each_position(whole_[part], [&](Position at) { bits.push_back(whole_[part].bits(at)); });
  return bits;
}

}  // namespace aegis::emulator
