// The backward pass over one head group.

/// What the backward pass needs of each of a tile's queries. Padding is zero.
struct QueryTile {
  QueryTile(const Rows out, const Rows grad_out, const float* its_lse) {
    std::copy_n(its_lse, out.count, lse);
    for (int64_t row = 0; row < out.count; ++row) {
      Floats sum{};
      for (int c = 0; c < out.width; c += kLanes)
        sum = fused(out.read(row, c), grad_out.read(row, c), sum);
      dot[row] = sum_of(sum);
    }
  }

  float lse[kTile] = {};
  float dot[kTile] = {};
};

/// One tile's P and dS, as operands. dS lacks the scale.
struct Gradients {
  explicit Gradients(Workspace& space)
      : p(space.take(kTile * kTile)),
        ds(space.take(kTile * kTile)),
        ds_stacked(kPerWord == 1 ? ds : space.take(kTile * kTile)) {}

  void make(const float* scores, const float* grad_p, int64_t keys, const QueryTile& queries,
            float scale) const {
    const Gradients to = *this;
    const Floats factor = splat(scale);
    for (int query = 0; query < kTile; query += 2 * kLanes) {
      const Floats lse[2] = {load(queries.lse + query), load(queries.lse + query + kLanes)};
      const Floats dots[2] = {load(queries.dot + query), load(queries.dot + query + kLanes)};
      for (int64_t key = 0; key < keys; key += 2) {
        Floats slopes[2][2];
#pragma GCC unroll 2
        for (int r = 0; r < 2; ++r) {
          const int64_t at = (key + r) * kTile + query;
          Floats weights[2];
#pragma GCC unroll 2
          for (int v = 0; v < 2; ++v) {
            weights[v] =
                power_of_two((scaled(load(scores + at + v * kLanes), factor) - lse[v]) * kLog2e);
            slopes[r][v] = weights[v] * (load(grad_p + at + v * kLanes) - dots[v]);
          }
          store_adjacent(to.p + at / kPerWord, weights[0], weights[1]);
          store_adjacent(to.ds + at / kPerWord, slopes[r][0], slopes[r][1]);
        }
        if constexpr (kPerWord > 1) {
          float* stacked = to.ds_stacked + key / kPerWord * kTile + query;
          store_stacked(stacked, slopes[0][0], slopes[1][0]);
          store_stacked(stacked + kLanes, slopes[0][1], slopes[1][1]);
        }
      }
    }
  }

  float* p;
  float* ds;
  float* ds_stacked;
};

/// The identities' sums for one group, in fp32 over a tile's rows and in fp64 from there on.
class IdentitySums {
 public:
  IdentitySums(const Backward& call, int64_t index, const Group& group, const Rows& values)
      : weights_(weights_of(call.problem, group)),
        width_(values.width),
        unit_(static_cast<float>(format_of(call.problem.dtype()).unit)),
        largest_value_(largest_norm(values)),
        totals_(call.sums + index * kSums * width_),
        notes_(call.notes[index]) {}

  void add_tile(const Gradients& tile, int64_t keys) {
    constexpr int kWords = kTile / kPerWord;
    for (int word = 0; word < kWords; word += kLanes) {
      Floats sums[2][kPerWord] = {};
      for (int64_t at = word; at < keys * kWords; at += kWords) {
#pragma GCC unroll 2
        for (int part = 0; part < kPerWord; ++part) {
          sums[0][part] += part_of(load(tile.p + at), part);
          sums[1][part] += part_of(load(tile.ds + at), part);
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < 2 * kPerWord; ++i) {
        float* total = &row_sums_[i % 2][i / 2][word];
        store(total, load(total) + sums[i % 2][i / 2]);
      }
    }
  }

  [[gnu::noinline]] void add_queries(const Rows q, const float* grad_q, const Rows out,
                                     const Rows grad_out, const QueryTile& tile) {
    const Weights<float> weights = weights_;
    const int width = width_;
    std::optional<scores::QueryRow> rows[kTile];
    for (int64_t row = 0; row < q.count; ++row) {
      Floats squares{};
      Floats energy{};
      for (int c = 0; c < width; c += kLanes) {
        const Floats grad = grad_out.read(row, c);
        const Floats term = out.read(row, c) * grad;
        squares = fused(term, term, squares);
        energy = fused(grad, grad, energy);
      }
      rows[row] = query_row(weights, tile.lse[row], tile.dot[row], sum_of(squares),
                            explained(row, tile.lse[row], std::sqrt(sum_of(energy))));
      notes_ |= rows[row]->shared.notes;
    }
    memset(row_sums_, 0, sizeof(row_sums_));
    for (int c = 0; c < width; c += kLanes) {
      Sums sums = {};
      for (int64_t row = 0; row < q.count; ++row) {
        const scores::QueryRow& shared = *rows[row];
        float values[4][kLanes];
        store(values[0], q.read(row, c));
        store(values[1], load(grad_q + row * width + c));
        store(values[2], out.read(row, c));
        store(values[3], grad_out.read(row, c));
#pragma omp simd simdlen(kLanes)
        for (int i = 0; i < kLanes; ++i) {
          scores::add_query(sums + i, kLanes, weights, shared, values[0][i], values[1][i],
                            values[2][i], values[3][i]);
        }
      }
      flush(sums, c);
    }
  }

  [[gnu::noinline]] void add_keys(const Rows k, const float* grad_k, const Rows v,
                                  const float* grad_v) {
    const Weights<float> weights = weights_;
    const int width = width_;
    for (int c = 0; c < width; c += kLanes) {
      Sums sums = {};
      for (int64_t row = 0; row < k.count; ++row) {
        float values[4][kLanes];
        store(values[0], k.read(row, c));
        store(values[1], load(grad_k + row * width + c));
        store(values[2], v.read(row, c));
        store(values[3], load(grad_v + row * width + c));
#pragma omp simd simdlen(kLanes)
        for (int i = 0; i < kLanes; ++i)
          add_key(sums + i, kLanes, weights, values[0][i], values[1][i], values[2][i],
                  values[3][i]);
      }
      flush(sums, c);
    }
  }

  void note_bad_values(const GroupViews& views) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int i = 0; i < kSums * width_; ++i) total += totals_[i];
    if (is_finite(total)) return;
    for (const Part part : {kQ, kK, kV, kDO, kO, kDQ, kDK, kDV})
      for_each_position(views[part],
                        [&](Position at) { notes_ |= note_if_bad(part, views[part].value(at)); });
  }

 private:
  /// For one vector of channels, so that they stay in registers.
  using Sums = float[kSums * kLanes];

  /// No more of a row's sums than rounding explains. A fault in P or dP then stays in the residual.
  [[nodiscard]] RowSums explained(int64_t row, float lse, float grad_norm) const {
    const float slack = unit_ + std::fabs(lse) * 0x1p-21F;
    const float leak = slack * grad_norm * largest_value_;
    const float p = row_sums_[0][row % kPerWord][row / kPerWord];
    const float ds = row_sums_[1][row % kPerWord][row / kPerWord];
    return {std::min(std::max(p, 1 - slack), 1 + slack),
            weights_.scale * std::min(std::max(ds, -leak), leak)};
  }

  [[gnu::always_inline]] void flush(const Sums& sums, int first_channel) {
#pragma GCC unroll 12
    for (int i = 0; i < kSums; ++i) {
      double* totals = totals_ + int64_t{i} * width_ + first_channel;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) totals[lane] += sums[i * kLanes + lane];
    }
  }

  Weights<float> weights_;
  int width_;
  float unit_;
  float largest_value_;
  double* totals_;
  uint32_t& notes_;
  /// Of P and of dS, by a query's place in its word and by that word.
  float row_sums_[2][kPerWord][kTile / kPerWord] = {};
};

void backward(const Backward& call, int64_t index, float* memory) {
  using Target = Strike::Target;
  const Problem& problem = call.problem;
  const Group group = problem.group(index);
  if (group.queries == 0) return;
  const GroupViews views = problem.views(group);
  const int64_t heads = views[kQ].batch;
  const auto width = static_cast<int>(problem.width);
  const auto scale = static_cast<float>(problem.rule.scale);

  Workspace space(memory);
  const Operand q(space, kTile, width, kColumns | kStacked);
  const Operand grad_out(space, kTile, width, kColumns | kStacked);
  const Operand k(space, group.keys, width, kStacked);
  const Operand v(space, group.keys, width, kRows);
  float* scores = space.take(kTile * kTile);
  float* grad_p = space.take(kTile * kTile);
  const Gradients tile(space);
  float* grad_q = space.take(kTile * kMostWidth);
  const int64_t key_words = round_up(group.keys, kTile) * width;
  float* grad_k = space.take(key_words);
  float* grad_v = space.take(key_words);
  std::fill_n(grad_k, key_words, 0.0F);
  std::fill_n(grad_v, key_words, 0.0F);
  k.pack(Rows(views[kK], 0, 0, group.keys));
  v.pack(Rows(views[kV], 0, 0, group.keys));
  std::optional<IdentitySums> sums;
  if (call.draw.picks(index)) sums.emplace(call, index, group, Rows(views[kV], 0, 0, group.keys));

  for (int64_t number = 0; number < heads * ceil_div(group.queries, kTile); ++number) {
    const int64_t head = number % heads;
    const int64_t first = number / heads * kTile;
    const auto rows_of = [&](Part part) { return Rows(views[part], head, first, kTile); };
    const Rows queries = rows_of(kQ);
    q.pack(queries);
    grad_out.pack(rows_of(kDO));
    const QueryTile known(rows_of(kO), rows_of(kDO),
                          static_cast<const float*>(views[kLse].address({head, first, 0})));
    const int64_t depth = ceil_div(queries.count, kPerWord);
    ScoreTiles walk(call, group, group.kv_head * heads + head, queries, sums.has_value());
    while (walk.next(scores, k, q)) {
      const int64_t offset = walk.first_key * width;
      multiply_transposed(grad_p, v, walk.first_key, grad_out, walk.keys);
      tile.make(scores, grad_p, walk.keys, known, scale);
      if (sums) sums->add_tile(tile, walk.keys);
      multiply(grad_v + offset, kOnes.data(), {tile.p, kTile / kPerWord, 1}, grad_out.stacked,
               walk.keys, width, depth);
      multiply(grad_k + offset, kOnes.data(), {tile.ds, kTile / kPerWord, 1}, q.stacked, walk.keys,
               width, depth);
      multiply(grad_q, offset == 0 ? nullptr : kOnes.data(), {tile.ds_stacked, 1, kTile},
               k.stacked + offset / kPerWord, queries.count, width, walk.keys / kPerWord);
    }
    const Rows results = rows_of(kDQ);
    for (int64_t row = 0; row < queries.count; ++row)
      finish_row(grad_q + row * width, scale, results, row, call.strike, Target::kDQ,
                 walk.matrix());
    if (!sums) continue;
    add_to(call.scores[Ledger::slot(problem, group, group.kv_head * heads + head,
                                    first / kBlockQueries)],
           walk.share());
    sums->add_queries(queries, grad_q, rows_of(kO), rows_of(kDO), known);
  }

  for (int64_t first = 0; first < group.keys; first += kTile) {
    const auto rows_of = [&](Part part) { return Rows(views[part], 0, first, kTile); };
    const Rows to_k = rows_of(kDK);
    const Rows to_v = rows_of(kDV);
    for (int64_t row = 0; row < to_k.count; ++row) {
      finish_row(grad_k + (first + row) * width, scale, to_k, row, call.strike, Target::kDK, index);
      finish_row(grad_v + (first + row) * width, 1, to_v, row, call.strike, Target::kDV, index);
    }
    if (sums)
      sums->add_keys(rows_of(kK), grad_k + first * width, rows_of(kV), grad_v + first * width);
  }
  if (sums) sums->note_bad_values(views);
}
