// Rows of the program's tensors, their packed forms, and the products of those.

constexpr int kLineWords = 16;

class Workspace {
 public:
  explicit Workspace(float* memory) : next_(memory) {}

  /// One more cache line keeps equal places of different tiles out of each other's cache sets.
  float* take(int64_t words) {
    return std::exchange(next_, next_ + round_up(words, kLineWords) + kLineWords);
  }

 private:
  float* next_;
};

/// Consecutive rows of one head, in the program's memory.
struct Rows {
  Rows(const Matrices& source, int64_t head, int64_t from, int64_t most)
      : data(static_cast<uint16_t*>(source.address({head, from, 0}))),
        stride(source.row_stride),
        first(from),
        count(least(most, source.rows - from)),
        width(static_cast<int>(source.cols)),
        bf16(source.dtype == DType::kBFloat16) {}

  [[nodiscard]] uint16_t* at(int64_t row, int channel) const {
    return data + row * stride + channel;
  }
  [[nodiscard]] Floats read(int64_t row, int channel) const {
    return bf16 ? Floats(widen_bits(at(row, channel)) << 16) : widen_fp16(at(row, channel));
  }
  void write(int64_t row, int channel, Floats values) const {
    bf16 ? narrow_bf16(at(row, channel), values) : narrow_fp16(at(row, channel), values);
  }

  uint16_t* data;
  int64_t stride;
  int64_t first;
  int64_t count;
  int width;
  bool bf16;
};

/// A word of `kRows` or `kColumns` holds consecutive channels, and one of `kStacked` consecutive
/// rows. `kColumns` is the transpose of one tile's `kRows`, which every operand has.
enum Form : uint8_t { kRows = 0, kColumns = 1, kStacked = 2 };

/// Packed rows, padded with zeros to whole tiles.
struct Operand {
  Operand(Workspace& space, int64_t most_rows, int its_width, int forms)
      : width(its_width), words(its_width / kPerWord) {
    const int64_t size = round_up(most_rows, kTile) * words;
    rows = space.take(size);
    if ((forms & kColumns) != 0) columns = space.take(size);
    if ((forms & kStacked) != 0) stacked = kPerWord == 1 ? rows : space.take(size);
  }

  void pack(const Rows from) const {
    const int64_t padded = round_up(from.count, kTile);
    float* to = rows;
    for (int64_t row = 0; row < from.count; ++row) {
      for (int c = 0; c < from.width; c += kLanes * kPerWord, to += kLanes)
        store(to, kPerWord == 1 ? from.read(row, c) : load(from.at(row, c)));
    }
    std::fill(to, rows + padded * words, 0.0F);
    if (columns != nullptr) transpose_rows();
    if (stacked != nullptr && stacked != rows) stack_rows(padded);
  }

  [[nodiscard]] Floats read(int64_t row, int channel) const {
    const float* from = rows + row * words;
    if constexpr (kPerWord == 1) return load(from + channel);
    return Floats(widen_bits(reinterpret_cast<const uint16_t*>(from) + channel) << 16);
  }

  int width;
  int words;
  float* rows = nullptr;
  float* columns = nullptr;
  float* stacked = nullptr;

 private:
  void transpose_rows() const {
    const Operand self = *this;
    for (int64_t row = 0; row < kTile; row += kLanes) {
      for (int64_t word = 0; word < self.words; word += kLanes) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          square[i] = load(self.rows + (row + i) * self.words + word);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(self.columns + (word + i) * kTile + row, square[i]);
      }
    }
  }

  void stack_rows(int64_t count) const {
    const Operand self = *this;
    for (int64_t pair = 0; pair < count / 2; ++pair) {
      const auto* upper = reinterpret_cast<const uint16_t*>(self.rows + pair * self.width);
      for (int c = 0; c < self.width; c += kLanes) {
        store(self.stacked + pair * self.width + c,
              widen_bits(upper + c) | widen_bits(upper + self.width + c) << 16);
      }
    }
  }
};

constexpr int kMicroRows = 4;

/// The left operand of a product, whose words are broadcast.
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t step;
};

/// `out` and `right` have `cols` columns. Each product starts from zero and is then added, which
/// keeps long sums accurate. Row r of `out` is first multiplied by `keep[r]`, or is overwritten if
/// `keep` is null. Rows are rounded up to `kMicroRows`.
[[gnu::noinline]] void multiply(float* out, const float* keep, const Left left, const float* right,
                                int64_t rows, int64_t cols, int64_t depth) {
  for (int64_t col = 0; col < cols; col += kMicroVectors * kLanes) {
    for (int64_t row = 0; row < rows; row += kMicroRows) {
      Floats sums[kMicroRows][kMicroVectors] = {};
      const float* a = left.data + row * left.row_stride;
      const float* b = right + col;
      // The gradients of a long sequence's keys do not fit in the cache.
#pragma GCC unroll 4
      for (int r = 0; r < kMicroRows; ++r) {
#pragma GCC unroll 4
        for (int c = 0; c < kMicroVectors * kLanes; c += kLineWords)
          __builtin_prefetch(out + (row + r) * cols + col + c);
      }
      for (int64_t step = 0; step < depth; ++step, a += left.step, b += cols) {
#pragma GCC unroll 4
        for (int r = 0; r < kMicroRows; ++r) {
          const Floats word = splat(a[r * left.row_stride]);
#pragma GCC unroll 4
          for (int v = 0; v < kMicroVectors; ++v)
            sums[r][v] = dot(sums[r][v], word, load(b + v * kLanes));
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kMicroRows; ++r) {
        float* to = out + (row + r) * cols + col;
        if (keep != nullptr) {
          const Floats factor = splat(keep[row + r]);
#pragma GCC unroll 4
          for (int v = 0; v < kMicroVectors; ++v)
            sums[r][v] = fused(load(to + v * kLanes), factor, sums[r][v]);
        }
#pragma GCC unroll 4
        for (int v = 0; v < kMicroVectors; ++v) store(to + v * kLanes, sums[r][v]);
      }
    }
  }
}

constexpr auto kOnes = [] {
  std::array<float, kTile> ones{};
  ones.fill(1);
  return ones;
}();

/// Makes a tile with `keys` rows from those of `by_key`, from `first_key` on.
inline void multiply_transposed(float* tile, const Operand& by_key, int64_t first_key,
                                const Operand& by_query, int64_t keys) {
  multiply(tile, nullptr, {by_key.rows + first_key * by_key.words, by_key.words, 1},
           by_query.columns, keys, kTile, by_key.words);
}

/// Scales one row of a result, lets a drill strike it, and stores it.
inline void finish_row(float* values, float factor, const Rows to, int64_t row,
                       const Strike& strike, Strike::Target target, int64_t matrix) {
  for (int c = 0; c < to.width; c += kLanes) store(values + c, load(values + c) * factor);
  for (int c = 0; strike.target == target && c < to.width; ++c)
    values[c] = strike.apply(target, values[c], matrix, to.first + row, c);
  for (int c = 0; c < to.width; c += kLanes) to.write(row, c, load(values + c));
}

/// Sums over a row's channels. `add(sum, channel)` adds the terms of one vector of them.
template <typename Add>
[[gnu::always_inline]] inline float sum_over_channels(int width, const Add& add) {
  Floats even{};
  Floats odd{};
  for (int first = 0; first < width; first += kLeastWidth) {
#pragma GCC unroll 8
    for (int c = 0; c < kLeastWidth; c += 2 * kLanes) {
      even = add(even, first + c);
      odd = add(odd, first + c + kLanes);
    }
  }
  return sum_of(even + odd);
}

[[gnu::always_inline]] inline float squared_norm(const Operand& rows, int64_t row) {
  return sum_over_channels(rows.width, [&](Floats sum, int c) {
    return fused(rows.read(row, c), rows.read(row, c), sum);
  });
}

/// The largest Euclidean norm of the first `count` rows.
inline float largest_norm(const Operand rows, int64_t count) {
  float largest = 0;
  for (int64_t row = 0; row < count; ++row) largest = std::max(largest, squared_norm(rows, row));
  return std::sqrt(largest);
}

/// Vectors in one row of a tile of fp32.
constexpr int kTileVectors = kTile / kLanes;
