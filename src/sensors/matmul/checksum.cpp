#include "sensors/matmul/checksum.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace aegis {
namespace {

Weights draw_weights(uint32_t draw) {
  Weights weights{};
  for (int i = 0; i < kBlock; ++i) {
    weights.values[i] = 1 + static_cast<float>(i) / (4 * kBlock);
    std::swap(weights.values[i], weights.values[hash_of(draw, i) % (i + 1)]);
  }
  // Weights that add up to nothing would hide an error that is the same all along a row.
  for (int turn = 0;
       turn == 0 || std::abs(std::reduce(weights.values, weights.values + kBlock)) < 4; ++turn) {
    for (int i = 0; i < kBlock; ++i)
      weights.values[i] *= (hash_of(draw, turn, i) & 1) != 0 ? -1 : 1;
  }
  return weights;
}

}  // namespace

const Weights& weights_for(uint32_t draw) {
  static const auto table = [] {
    std::array<Weights, kWeightDraws> all{};
    for (uint32_t i = 0; i < kWeightDraws; ++i) all[i] = draw_weights(i);
    return all;
  }();
  return table[draw % kWeightDraws];
}

}  // namespace aegis
