// The backward pass over one head group.

/// What the backward pass needs of each of a tile's queries. Padding is zero.
struct QueryTile {
  QueryTile(const Operand out, const Operand grad_out, const float* its_lse, int64_t count) {
    std::copy_n(its_lse, count, lse);
    for (int64_t row = 0; row < count; ++row) {
      dot[row] = sum_over_channels(out.width, [&](Floats sum, int c) {
        return fused(out.read(row, c), grad_out.read(row, c), sum);
      });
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
  IdentitySums(const Backward& call, int64_t index, const Group& group, const Operand& values)
      : weights_(weights_of(call.problem, group)),
        width_(values.width),
        unit_(static_cast<float>(format_of(call.problem.dtype()).unit)),
        largest_value_(largest_norm(values, group.keys)),
        totals_(call.sums + index * kSums * width_),
        notes_(call.notes[index]) {}

  void add_tile(const Gradients& tile, int64_t keys) {
    add_rows(row_sums_[0], tile.p, keys);
    add_rows(row_sums_[1], tile.ds, keys);
  }

  [[gnu::noinline, gnu::flatten]] void add_queries(const Operand q, const float* grad_q,
                                                   const Operand out, const Operand grad_out,
                                                   const QueryTile& tile, int64_t count) {
    const Weights<float> weights = weights_;
    float squares[kTile];
    float energies[kTile];
    for (int64_t row = 0; row < count; ++row) {
      energies[row] = squared_norm(grad_out, row);
      squares[row] = sum_over_channels(q.width, [&](Floats sum, int c) {
        const Floats term = out.read(row, c) * grad_out.read(row, c);
        return fused(term, term, sum);
      });
    }
    std::optional<scores::QueryRow> rows[kTile];
    uint32_t notes = 0;
    for (int64_t row = 0; row < count; ++row) {
      rows[row] = query_row(weights, tile.lse[row], tile.dot[row], squares[row],
                            explained(row, tile.lse[row], std::sqrt(energies[row])));
      notes |= rows[row]->shared.notes;
    }
    notes_ |= notes;
    memset(row_sums_, 0, sizeof(row_sums_));
    const auto add = [&](float* sums, int64_t row, int c) {
      const scores::QueryRow& shared = *rows[row];
      float values[4][kLanes];
      store(values[0], q.read(row, c));
      store(values[1], load(grad_q + row * q.width + c));
      store(values[2], out.read(row, c));
      store(values[3], grad_out.read(row, c));
#pragma omp simd simdlen(kLanes)
      for (int i = 0; i < kLanes; ++i) {
        scores::add_query(sums + i, kLanes, weights, shared, values[0][i], values[1][i],
                          values[2][i], values[3][i]);
      }
    };
    // All twelve sums and their operands do not fit in sixteen registers.
    gather<kValues, kQueries>(count, add);
    gather<kQueries, kIdentities>(count, add);
  }

  /// Takes up to `kTile` rows of each, from row `first` on.
  [[gnu::noinline, gnu::flatten]] void add_keys(const Operand k, const float* grad_k,
                                                const Operand v, const float* grad_v, int64_t first,
                                                int64_t count) {
    const Weights<float> weights = weights_;
    gather<kValues, kIdentities>(count, [&](float* sums, int64_t row, int c) {
      float values[4][kLanes];
      store(values[0], k.read(first + row, c));
      store(values[1], load(grad_k + (first + row) * k.width + c));
      store(values[2], v.read(first + row, c));
      store(values[3], load(grad_v + (first + row) * k.width + c));
#pragma omp simd simdlen(kLanes)
      for (int i = 0; i < kLanes; ++i)
        add_key(sums + i, kLanes, weights, values[0][i], values[1][i], values[2][i], values[3][i]);
    });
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
  using TileSums = float[kPerWord][kTile / kPerWord];

  static void add_rows(TileSums& totals, const float* tile, int64_t keys) {
    Floats sums[kTileVectors] = {};
    for (int64_t key = 0; key < keys; ++key, tile += kTile / kPerWord) {
#pragma GCC unroll 16
      for (int i = 0; i < kTileVectors; ++i)
        sums[i] += part_of(load(tile + i / kPerWord * kLanes), i % kPerWord);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kTileVectors; ++i) {
      float* total = &totals[i % kPerWord][i / kPerWord * kLanes];
      store(total, load(total) + sums[i]);
    }
  }

  /// No more of a row's sums than rounding explains. A fault in P or dP then stays in the residual.
  [[nodiscard]] RowSums explained(int64_t row, float lse, float grad_norm) const {
    const float slack = unit_ + std::fabs(lse) * 0x1p-21F;
    const float leak = slack * grad_norm * largest_value_;
    const float p = row_sums_[0][row % kPerWord][row / kPerWord];
    const float ds = row_sums_[1][row % kPerWord][row / kPerWord];
    return {std::min(std::max(p, 1 - slack), 1 + slack),
            weights_.scale * std::min(std::max(ds, -leak), leak)};
  }

  /// Calls `add(sums, row, channel)` for each vector of channels, whose sums stay in registers, and
  /// keeps those of the identities from `kFirst` to before `kEnd`. The compiler drops the others.
  template <int kFirst, int kEnd, typename Add>
  [[gnu::always_inline]] void gather(int64_t rows, const Add& add) {
    for (int c = 0; c < width_; c += kLanes) {
      float sums[kSums * kLanes] = {};
      for (int64_t row = 0; row < rows; ++row) add(sums, row, c);
#pragma GCC unroll 12
      for (int i = 0; i < kSums; ++i) {
        if (i % kIdentities < kFirst || i % kIdentities >= kEnd) continue;
        double* totals = totals_ + int64_t{i} * width_ + c;
#pragma omp simd simdlen(kLanes)
        for (int lane = 0; lane < kLanes; ++lane) totals[lane] += sums[i * kLanes + lane];
      }
    }
  }

  Weights<float> weights_;
  int width_;
  float unit_;
  float largest_value_;
  double* totals_;
  uint32_t& notes_;
  /// Of P and of dS, by a query's place in its word and by that word.
  TileSums row_sums_[2] = {};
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
  const Operand out(space, kTile, width, kRows);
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
  if (call.draw.picks(index)) sums.emplace(call, index, group, v);

  for (int64_t number = 0; number < heads * ceil_div(group.queries, kTile); ++number) {
    const int64_t head = number % heads;
    const int64_t first = number / heads * kTile;
    const auto rows_of = [&](Part part) { return Rows(views[part], head, first, kTile); };
    const Rows queries = rows_of(kQ);
    q.pack(queries);
    grad_out.pack(rows_of(kDO));
    out.pack(rows_of(kO));
    const auto* lse = static_cast<const float*>(views[kLse].address({head, first, 0}));
    const QueryTile known(out, grad_out, lse, queries.count);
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
    sums->add_queries(q, grad_q, out, grad_out, known, queries.count);
  }

  for (int64_t first = 0; first < group.keys; first += kTile) {
    const auto rows_of = [&](Part part) { return Rows(views[part], 0, first, kTile); };
    const Rows to_k = rows_of(kDK);
    const Rows to_v = rows_of(kDV);
    for (int64_t row = 0; row < to_k.count; ++row) {
      finish_row(grad_k + (first + row) * width, scale, to_k, row, call.strike, Target::kDK, index);
      finish_row(grad_v + (first + row) * width, 1, to_v, row, call.strike, Target::kDV, index);
    }
    if (sums) sums->add_keys(k, grad_k, v, grad_v, first, to_k.count);
  }
  if (sums) sums->note_bad_values(views);
}
