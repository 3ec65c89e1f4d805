// What both passes do with a tile of scores: the mask, the fingerprint and the exponential.

constexpr float kLog2e = std::numbers::log2e_v<float>;

/// 2^x, to 2e-7 of its value. It is zero below -126.5.
inline Floats power_of_two(Floats x) {
  // Adding this rounds to a whole number, and leaves that number's biased form in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  x = smaller(splat(127), larger(splat(-127), x));
  const Floats whole = x + kRounder;
  const Floats rest = x - (whole - kRounder);
  Floats series = fused(splat(1.326472731e-3F), rest, splat(9.671512991e-3F));
  series = fused(series, rest, splat(5.550733581e-2F));
  series = fused(series, rest, splat(2.402224243e-1F));
  series = fused(series, rest, splat(6.931470037e-1F));
  return fused(series, rest, splat(1)) * Floats(Words(whole) << 23);
}

constexpr int kLaneClasses = 4;

struct WeightTable {
  uint64_t of_row[kTile];
  /// For each class of rows that share a lane weight: the even columns, and the odd ones.
  uint64_t of_column[kLaneClasses][2][kTile / 2];
  /// What minus infinity at the masked places adds to the first n rows of a diagonal tile.
  uint64_t of_mask[kTile + 1];
};

constexpr WeightTable kWeights = [] {
  WeightTable table{};
  for (int i = 0; i < kTile; ++i) {
    table.of_row[i] = register_weight<Axis::kKey>(i);
    for (int lane = 0; lane < kLaneClasses; ++lane)
      table.of_column[lane][i % 2][i / 2] =
          lane_weight<Axis::kKey>(2 * lane) * weight<Axis::kQuery>(i);
  }
  uint64_t masked = 0;
  for (int key = 0; key < kTile; ++key) {
    table.of_mask[key + 1] =
        table.of_mask[key] + std::bit_cast<uint32_t>(-INFINITY) * masked * weight<Axis::kKey>(key);
    masked += weight<Axis::kQuery>(key);
  }
  return table;
}();

/// The fingerprint of up to `kTile` rows and columns of words, without the weights of the spans.
template <int kCols>
uint64_t fingerprint(const void* words, int64_t stride, int64_t rows) {
  static_assert(kTile == kSpan);
  constexpr int kVectors = std::min(kCols / kLanes, 4);
  Longs total{};
  for (int col = 0; col < kCols; col += kVectors * kLanes) {
    for (int lane = 0; lane < kLaneClasses; ++lane) {
      Longs even[kVectors] = {};
      Longs odd[kVectors] = {};
#pragma GCC unroll 16
      for (int i = 0; i < kTile / kLaneClasses; ++i) {
        const int row = 2 * lane + i / 2 * 2 * kLaneClasses + i % 2;
        if (row >= rows) break;
        const Longs factor = Longs{} + kWeights.of_row[row];
        const uint32_t* from = static_cast<const uint32_t*>(words) + row * stride + col;
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Floats pairs = load(from + v * kLanes);
          even[v] += multiply_low(Longs(pairs), factor);
          odd[v] += multiply_low(Longs(odd_lanes(pairs, kAllLanes)), factor);
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const int pair = (col + v * kLanes) / 2;
        total += even[v] * load<Longs>(&kWeights.of_column[lane][0][pair]) +
                 odd[v] * load<Longs>(&kWeights.of_column[lane][1][pair]);
      }
    }
  }
  uint64_t sum = 0;
  for (int i = 0; i < kLanes / 2; ++i) sum += total[i];
  return sum;
}

/// The sum of `input_term` over rows that start at a multiple of `kTile`.
inline uint64_t input_fingerprint(const Rows& rows) {
  const auto of_tile = rows.width == kMostWidth ? fingerprint<kTile> : fingerprint<kTile / 2>;
  uint64_t sum = 0;
  for (int64_t row = 0; row < rows.count; row += kTile) {
    sum += span_weight<Axis::kKey>(rows.first + row) *
           of_tile(rows.at(row, 0), rows.stride / 2, least(kTile, rows.count - row));
  }
  return sum;
}

/// Walks along the keys that one tile of queries sees.
class ScoreTiles {
 public:
  ScoreTiles(const Call& call, const Group& group, int64_t head, const Rows& queries, bool drawn)
      : call_(call),
        matrix_(group.sequence * call.problem.heads + head),
        first_query_(queries.first),
        queries_(queries.count),
        end_(call.causal() ? least(group.keys, queries.first + queries.count) : group.keys),
        drawn_(drawn) {}

  /// Leaves the next tile in `tile`, with masked scores at minus infinity. False at the end.
  bool next(float* tile, const Operand& k, const Operand& q) {
    first_key += kTile;
    if (first_key >= end_) return false;
    const int64_t real = least(kTile, end_ - first_key);
    keys = round_up(real, kMicroRows);
    multiply_transposed(tile, k, first_key, q, keys);
    if (call_.strike.target == Strike::Target::kScores) strike(tile, real);
    const bool diagonal = call_.causal() && first_key == first_query_;
    if (diagonal) mask_diagonal(tile);
    if (drawn_) {
      const uint64_t of_mask = diagonal ? kWeights.of_mask[real] : 0;
      sum_ += span_ * (fingerprint<kTile>(tile, kTile, real) - of_mask);
      span_ *= kSpanStep<Axis::kKey>;
    }
    std::fill(tile + real * kTile, tile + keys * kTile, -INFINITY);
    return true;
  }

  [[nodiscard]] int64_t matrix() const { return matrix_; }
  /// These queries' share of their block's fingerprint. Padding has scores of zero.
  [[nodiscard]] uint64_t share() const { return sum_ * span_weight<Axis::kQuery>(first_query_); }

  int64_t first_key = -kTile;
  /// With padding.
  int64_t keys = 0;

 private:
  void mask_diagonal(float* tile) const {
    const int64_t rows = keys;
    Words lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (uint32_t query = 0; query < kTile; query += kLanes) {
      for (uint32_t key = query + 1; key < rows; ++key) {
        float* at = tile + key * kTile + query;
        store(at, lanes + query < key ? splat(-INFINITY) : load(at));
      }
    }
  }

  void strike(float* tile, int64_t real) const {
    const Fault& fault = call_.strike.fault;
    if (fault.shape != Fault::Shape::kSm && fault.anchor.batch != matrix_) return;
    for (int64_t key = 0; key < real; ++key) {
      for (int64_t query = 0; query < queries_; ++query) {
        float& score = tile[key * kTile + query];
        score = call_.strike.apply(Strike::Target::kScores, score, matrix_, first_query_ + query,
                                   first_key + key);
      }
    }
  }

  const Call& call_;
  int64_t matrix_;
  int64_t first_query_;
  int64_t queries_;
  int64_t end_;
  bool drawn_;
  uint64_t sum_ = 0;
  uint64_t span_ = 1;
};

inline void add_to(uint64_t& word, uint64_t amount) {
  __atomic_fetch_add(&word, amount, __ATOMIC_RELAXED);
}

/// A product that is rounded before its next use. A huge score then cancels its own log-sum-exp.
inline Floats scaled(Floats scores, Floats scale) { return fused(scores, scale, Floats{}); }
