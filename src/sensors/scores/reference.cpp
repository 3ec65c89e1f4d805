#include "sensors/scores/reference.h"

#include <bit>
#include <climits>
#include <utility>

#include "backend/cpu/scores/passes.h"
#include "sensors/matmul/tensor_core.h"

namespace aegis::scores {
namespace {

/// Of an odd number, modulo 2^64. Each round of Newton's method doubles the bits that are right.
uint64_t inverse_of(uint64_t odd) {
  uint64_t inverse = odd;
  for (int bits = 3; bits < 64; bits *= 2) inverse *= 2 - odd * inverse;
  return inverse;
}

template <Axis kAxis>
std::vector<uint64_t> weights_from(int64_t first, int64_t count) {
  std::vector<uint64_t> weights(count);
  for (int64_t i = 0; i < count; ++i) weights[i] = weight<kAxis>(first + i);
  return weights;
}

}  // namespace

uint64_t input_fingerprint(const Matrices& rows, int64_t first) {
  uint64_t sum = 0;
  for (int64_t row = 0; row < rows.rows; ++row) {
    for (int index = 0; index < rows.cols / 2; ++index) {
      const int64_t col = 2 * int64_t{index};
      const uint64_t pair = rows.bits({0, row, col}) | rows.bits({0, row, col + 1}) << 16;
      sum += input_term(static_cast<uint32_t>(pair), index, first + row);
    }
  }
  return sum;
}

BlockReference::BlockReference(const Matrices& q, const Matrices& k, int64_t first_query,
                               bool causal, DeviceKind kind)
    : first_query_(first_query),
      causal_(causal),
      rows_(q.rows),
      keys_(causal ? least(k.rows, first_query + q.rows) : k.rows) {
  const Matrices seen = k.part({}, 1, keys_, k.cols);
  scores_ = kind == DeviceKind::kCpu ? scores_on_cpu(q, seen)
                                     : TensorCore::hopper().multiply(q, seen.transposed());
  for_each_position(view(), [&](Position at) {
    if (!visible(at.row, at.col)) scores_[at.row * keys_ + at.col] = NAN;
  });
}

template <typename Visit>
void BlockReference::for_each_score(Visit visit) const {
  const std::vector<uint64_t> by_query = weights_from<Axis::kQuery>(first_query_, rows_);
  const std::vector<uint64_t> by_key = weights_from<Axis::kKey>(0, keys_);
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t key = 0; key < keys_ && visible(row, key); ++key)
      visit(row, key, bits_as<uint32_t>(scores_[row * keys_ + key]), by_query[row] * by_key[key]);
  }
}

uint64_t BlockReference::fingerprint() const {
  uint64_t sum = 0;
  for_each_score([&](int64_t, int64_t, uint32_t bits, uint64_t factor) { sum += bits * factor; });
  return sum;
}

std::optional<WrongScore> BlockReference::explain(uint64_t observed) const {
  const uint64_t difference = observed - fingerprint();
  if (difference == 0) return std::nullopt;
  std::optional<WrongScore> found;
  int fewest = INT_MAX;
  for_each_score([&](int64_t row, int64_t key, uint32_t bits, uint64_t factor) {
    const uint64_t other = bits + difference * inverse_of(factor);
    const int flipped = std::popcount(other ^ bits);
    if (other > UINT32_MAX || flipped > fewest) return;
    found = {first_query_ + row, key, bits_as<float>(bits),
             bits_as<float>(static_cast<uint32_t>(other))};
    if (std::exchange(fewest, flipped) == flipped) found.reset();
  });
  return found;
}

}  // namespace aegis::scores
