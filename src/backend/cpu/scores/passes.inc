// The passes, written once. Included in a namespace that describes one instruction set.
//
// A tile of scores has a row for each key and a lane for each query, so the softmax needs no sums
// across lanes. Checks are loops of their own over finished tiles, and cannot change a result.

#include "backend/cpu/scores/operands.inc"
//
#include "backend/cpu/scores/tiles.inc"
//
#include "backend/cpu/scores/backward.inc"
#include "backend/cpu/scores/forward.inc"

void all_scores(const Matrices& q, const Matrices& k, float* scores, float* memory) {
  Workspace space(memory);
  const auto width = static_cast<int>(q.cols);
  const Operand queries(space, kTile, width, kColumns);
  const Operand keys(space, kTile, width, kRows);
  float* tile = space.take(kTile * kTile);
  for (int64_t row = 0; row < q.rows; row += kTile) {
    queries.pack(Rows(q, 0, row, kTile));
    for (int64_t col = 0; col < k.rows; col += kTile) {
      keys.pack(Rows(k, 0, col, kTile));
      multiply_transposed(tile, keys, 0, queries, kTile);
      for (int64_t i = 0; i < least(kTile, q.rows - row); ++i) {
        for (int64_t j = 0; j < least(kTile, k.rows - col); ++j)
          scores[(row + i) * k.rows + col + j] = tile[j * kTile + i];
      }
    }
  }
}

constexpr Passes kPasses{kName, kPerWord == 2, forward, backward, all_scores};
