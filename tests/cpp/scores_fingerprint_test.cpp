// The properties that the score fingerprint promises, on its weights and on real blocks.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>
#include <vector>

#include "sensors/scores/fingerprint.h"

namespace aegis::scores {
namespace {

constexpr int kKeys = 192;
constexpr uint32_t kSign = 1U << 31;

uint64_t weight_at(int64_t query, int64_t key) {
  return weight<Axis::kQuery>(query) * weight<Axis::kKey>(key);
}

/// Row-major, with `kKeys` columns.
const std::vector<uint64_t>& block_weights() {
  static const auto kAll = [] {
    std::vector<uint64_t> all(size_t{kBlockQueries} * kKeys);
    for (int64_t i = 0; i < std::ssize(all); ++i) all[i] = weight_at(i / kKeys, i % kKeys);
    return all;
  }();
  return kAll;
}

std::vector<uint32_t> gaussian_block() {
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<float> normal;
  std::vector<uint32_t> scores(block_weights().size());
  for (uint32_t& score : scores) score = bits_as<uint32_t>(normal(generator));
  return scores;
}

uint64_t change_of(size_t index, uint32_t before, uint32_t after) {
  return (uint64_t{after} - before) * block_weights()[index];
}

TEST(ScoreFingerprint, WeightsArePowersOfOneGenerator) {
  // Such a base has order 2^30, and no power of it is minus one.
  ASSERT_EQ(kKeyBase % 8, 5U);
  for (const int64_t key : {0, 1, 6, 63, 64, 8191, 1'000'003}) {
    for (int query = 0; query < kBlockQueries; ++query) {
      EXPECT_EQ(static_cast<uint32_t>(weight_at(query, key)),
                static_cast<uint32_t>(power(kKeyBase, key + query * kQueryExponent)));
    }
  }
}

/// Two flipped bits cancel only if their weights are equal or opposite modulo 2^33, and a swap goes
/// unseen only if they are equal.
TEST(ScoreFingerprint, NoTwoPlacesOfTheLongestBlockShareAnExponent) {
  constexpr int64_t kOrder = int64_t{1} << 30;
  for (int64_t apart = 1; apart < kBlockQueries; ++apart) {
    const int64_t keys_apart = apart * kQueryExponent % kOrder;
    EXPECT_GE(least(keys_apart, kOrder - keys_apart), kMostKeys);
  }
}

TEST(ScoreFingerprint, WeightsOfABlockOf8192KeysAreAllDifferent) {
  std::vector<uint32_t> low;
  low.reserve(kBlockQueries);
  for (int query = 0; query < kBlockQueries; ++query) low.push_back(weight<Axis::kQuery>(query));
  for (int key = 1; key < 8192; ++key) {
    const uint64_t factor = weight<Axis::kKey>(key);
    for (int query = 0; query < kBlockQueries; ++query) low.push_back(low[query] * factor);
  }
  EXPECT_TRUE(std::ranges::all_of(low, [](uint32_t word) { return word % 4 == 1; }));
  std::ranges::sort(low);
  EXPECT_EQ(std::ranges::adjacent_find(low), low.end());
}

TEST(ScoreFingerprint, SeesEveryFlippedBit) {
  const auto scores = gaussian_block();
  for (size_t i = 0; i < scores.size(); ++i) {
    for (int bit = 0; bit < 32; ++bit)
      ASSERT_NE(change_of(i, scores[i], scores[i] ^ 1U << bit), 0U);
  }
}

TEST(ScoreFingerprint, SeesPairsOfFlipsAndSwaps) {
  const auto scores = gaussian_block();
  for (size_t i = 0; i < scores.size(); i += 499) {
    for (size_t j = i + 1; j < scores.size(); ++j) {
      for (const uint32_t mask : {1U, 1U << 23, kSign}) {
        ASSERT_NE(
            change_of(i, scores[i], scores[i] ^ mask) + change_of(j, scores[j], scores[j] ^ mask),
            0U);
      }
      ASSERT_EQ(change_of(i, scores[i], scores[j]) + change_of(j, scores[j], scores[i]) != 0,
                scores[i] != scores[j]);
    }
  }
}

TEST(ScoreFingerprint, SeesPeriodicFlipsEvenInEqualScores) {
  const std::vector<uint32_t> equal(block_weights().size(), bits_as<uint32_t>(1.0F));
  for (const auto& scores : {gaussian_block(), equal}) {
    for (const uint32_t mask : {1U, 1U << 30, kSign}) {
      for (int rows = 1; rows <= kBlockQueries; rows *= 2) {
        for (int cols = 1; cols <= kSpan; ++cols) {
          uint64_t change = 0;
          for (size_t query = rows - 1; query < kBlockQueries; query += rows) {
            for (size_t i = query * kKeys; i < (query + 1) * kKeys; i += cols)
              change += change_of(i, scores[i], scores[i] ^ mask);
          }
          ASSERT_NE(change, 0U) << mask << ' ' << rows << ' ' << cols;
        }
      }
    }
  }
}

TEST(ScoreFingerprint, EvenlySpacedWeightsSumToAnOddMultipleOfTheirNumber) {
  for (const int64_t period : {1, 2, 4, 16, 64, 128, 1024}) {
    uint64_t sum = 0;
    for (uint64_t count = 1; count <= 1024; ++count) {
      sum += weight<Axis::kKey>(static_cast<int64_t>(count) * period);
      ASSERT_EQ(std::countr_zero(sum), std::countr_zero(count));
    }
  }
}

}  // namespace
}  // namespace aegis::scores
