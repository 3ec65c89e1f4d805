// Operands whose words are fp32, so that P and dS are not rounded.

constexpr int kPerWord = 1;

inline Floats dot(Floats sum, Floats a, Floats b) { return fused(a, b, sum); }

/// Stores two vectors that follow each other in a row of a tile.
inline void store_adjacent(float* to, Floats left, Floats right) {
  store(to, left);
  store(to + kLanes, right);
}

/// Stores the vectors at one place of two rows of a tile.
inline void store_stacked(float* to, Floats upper, Floats lower) {
  store(to, upper);
  store(to + kTile, lower);
}

inline Floats part_of(Floats words, int /*part*/) { return words; }
