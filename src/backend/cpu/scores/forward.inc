// The forward pass over one head group.

/// Checks each row of O while it is in fp32: with signs s, s.O is the mean of s.V under the rounded
/// P that made it.
class OutputCheck {
 public:
  OutputCheck(Workspace& space, const Operand values, int64_t count)
      : by_key_(space.take(round_up(count, kTile))),
        width_(values.width),
        tolerance_(static_cast<float>(kTolerance * kCpuArithmetic.unit) *
                   largest_norm(values, count)) {
    for (int64_t key = 0; key < round_up(count, kMicroRows); ++key) {
      by_key_[key] = sum_over_channels(values.width, [&](Floats sum, int c) {
        return fused(values.read(key, c), load(&kSigns[c]), sum);
      });
    }
  }

  void begin_queries() { std::fill_n(by_query_, kTile, 0.0F); }

  void add(const float* weights, const float* keep, int64_t first_key, int64_t keys) {
    const float* factors = by_key_ + first_key;
    Floats sums[kPerWord][kTileVectors] = {};
    for (int64_t row = 0; row < keys / kPerWord; ++row) {
#pragma GCC unroll 16
      for (int i = 0; i < kPerWord * kTileVectors; ++i) {
        const int part = i % kPerWord;
        Floats& sum = sums[part][i / kPerWord];
        sum = fused(part_of(load(weights + row * kTile + i / kPerWord * kLanes), part),
                    splat(factors[row * kPerWord + part]), sum);
      }
    }
#pragma GCC unroll 16
    for (int v = 0; v < kTileVectors; ++v) {
      const int at = v * kLanes;
      const Floats sum = kPerWord == 1 ? sums[0][v] : sums[0][v] + sums[kPerWord - 1][v];
      store(by_query_ + at, fused(load(by_query_ + at), load(keep + at), sum));
    }
  }

  void finish_row(int64_t query, const float* out, float factor) {
    const float found = sum_over_channels(
        width_, [&](Floats sum, int c) { return fused(load(out + c), load(&kSigns[c]), sum); });
    // A NaN drops out here. The backward pass notes it.
    worst_ = std::max(worst_, std::fabs(found - by_query_[query] * factor));
  }

  /// Positive doubles are ordered like their bits.
  void report(uint64_t& word) const {
    if (!(tolerance_ > 0) || !is_finite(worst_)) return;
    const auto score = bits_as<uint64_t>(double{worst_} / tolerance_);
    uint64_t seen = 0;
    while (seen < score && !__atomic_compare_exchange_n(&word, &seen, score, false,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

 private:
  static constexpr auto kSigns = [] {
    std::array<float, kMostWidth> signs{};
    for (int c = 0; c < kMostWidth; ++c) signs[c] = hash_of(c) % 2 == 0 ? 1 : -1;
    return signs;
  }();

  float* by_key_;
  int width_;
  float tolerance_;
  float worst_ = 0;
  float by_query_[kTile] = {};
};

/// The running softmax of one tile of queries.
struct Softmax {
  Softmax() {
    std::fill_n(largest, kTile, -std::numeric_limits<float>::max());
    std::fill_n(total, kTile, 0.0F);
  }

  /// Turns scores into stacked weights, and leaves in `keep` what becomes of the earlier ones.
  void add(const float* scores, int64_t keys, float scale, float* weights) {
    const Floats factor = splat(scale * kLog2e);
    for (int query = 0; query < kTile; query += kLanes) {
      const Floats before = load(largest + query);
      Floats tops[kMicroRows] = {before, before, before, before};
      for (int64_t key = 0; key < keys; key += kMicroRows) {
#pragma GCC unroll 4
        for (int r = 0; r < kMicroRows; ++r)
          tops[r] = larger(tops[r], load(scores + (key + r) * kTile + query));
      }
      const Floats top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
      Floats sum{};
      for (int64_t key = 0; key < keys; key += 2) {
        const float* from = scores + key * kTile + query;
        const Floats upper = power_of_two((load(from) - top) * factor);
        const Floats lower = power_of_two((load(from + kTile) - top) * factor);
        sum += upper + lower;
        store_stacked(weights + key / kPerWord * kTile + query, upper, lower);
      }
      const Floats kept = power_of_two((before - top) * factor);
      store(keep + query, kept);
      store(largest + query, top);
      store(total + query, fused(load(total + query), kept, sum));
    }
  }

  float largest[kTile];
  float total[kTile];
  float keep[kTile] = {};
};

void forward(const Forward& call, int64_t index, int64_t share, int64_t shares, float* memory) {
  const Problem& problem = call.problem;
  const Group group = problem.group(index);
  const GroupViews views = problem.views(group);
  const int64_t heads = views[kQ].batch;
  const int64_t tiles = heads * ceil_div(group.queries, kTile);
  if (share >= tiles) return;
  const auto width = static_cast<int>(problem.width);
  const auto scale = static_cast<float>(problem.rule.scale);
  const bool drawn = call.draw.picks(index);

  Workspace space(memory);
  const Operand q(space, kTile, width, kColumns);
  const Operand k(space, group.keys, width, kRows);
  const Operand v(space, group.keys, width, kStacked);
  float* scores = space.take(kTile * kTile);
  float* weights = space.take(kTile * kTile);
  float* out = space.take(kTile * kMostWidth);
  const Rows keys(views[kK], 0, 0, group.keys);
  k.pack(keys);
  if (drawn && share == 0) call.ledger.keys[index] = input_fingerprint(keys);
  v.pack(Rows(views[kV], 0, 0, group.keys));
  OutputCheck check(space, v, drawn ? group.keys : 0);

  for (int64_t tile = share; tile < tiles; tile += shares) {
    const int64_t head = tile % heads;
    const Rows queries(views[kQ], head, tile / heads * kTile, kTile);
    q.pack(queries);
    ScoreTiles walk(call, group, group.kv_head * heads + head, queries, drawn);
    const int64_t slot =
        Ledger::slot(problem, group, group.kv_head * heads + head, queries.first / kBlockQueries);
    if (drawn) add_to(call.ledger.queries[slot], input_fingerprint(queries));
    Softmax softmax;
    check.begin_queries();
    while (walk.next(scores, k, q)) {
      softmax.add(scores, walk.keys, scale, weights);
      multiply(out, walk.first_key == 0 ? nullptr : softmax.keep, {weights, 1, kTile},
               v.stacked + walk.first_key * v.words, queries.count, width, walk.keys / kPerWord);
      if (drawn) check.add(weights, softmax.keep, walk.first_key, walk.keys);
    }
    if (drawn) add_to(call.ledger.scores[slot], walk.share());

    const Rows results(views[kO], head, queries.first, kTile);
    auto* lse = static_cast<float*>(views[kLse].address({head, queries.first, 0}));
    for (int64_t row = 0; row < queries.count; ++row) {
      const float factor = 1 / softmax.total[row];
      finish_row(out + row * width, factor, results, row, call.strike, Strike::Target::kO,
                 walk.matrix());
      if (drawn) check.finish_row(row, out + row * width, factor);
      lse[row] =
          scaled(splat(softmax.largest[row]), splat(scale))[0] + std::log(softmax.total[row]);
    }
  }
  if (drawn) check.report(call.ledger.outputs[index]);
}
