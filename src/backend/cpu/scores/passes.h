// The two passes of fused attention over one head group, for each instruction set.
#pragma once

#include <vector>

#include "sensors/scores/kernels.h"

namespace aegis::scores {

/// Scores are computed in squares of this many keys and queries.
inline constexpr int kTile = 64;
inline constexpr int kLeastWidth = 64;
inline constexpr int kMostWidth = 128;
inline constexpr Arithmetic kCpuArithmetic{0x1p-21, true, true};

/// `memory` is one thread's, aligned to 64 bytes, and has `workspace_words` words.
struct Passes {
  const char* name;
  /// Whether it multiplies pairs of bf16, and so takes no other type.
  bool bf16_only;
  /// Computes every `shares`th tile of queries, from number `share` on.
  void (*forward)(const Forward& call, int64_t group, int64_t share, int64_t shares, float* memory);
  void (*backward)(const Backward& call, int64_t group, float* memory);
  /// Q K^T in row-major order, with the bits that the passes get.
  void (*scores)(const Matrices& q, const Matrices& k, float* scores, float* memory);
};

inline int64_t workspace_words(int64_t keys, int64_t width) {
  return round_up(keys, kTile) * (5 * width + 1) + 16 * kTile * kMostWidth;
}

/// What this processor can run, fastest first.
const std::vector<Passes>& available_passes();

/// Uses these passes for every type that they take. For tests.
std::unique_ptr<Kernels> make_cpu_kernels(Backend& backend, const Passes& passes);

/// The scores of one head in host memory, in the arithmetic of the CPU's kernels.
std::vector<float> scores_on_cpu(const Matrices& q, const Matrices& k);

}  // namespace aegis::scores
