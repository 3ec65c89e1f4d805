// One block of scores, recomputed on the CPU.
#pragma once

#include <optional>
#include <vector>

#include "aegis/tensor.h"
#include "core/matrices.h"
#include "sensors/scores/fingerprint.h"

namespace aegis::scores {

/// The sum of `input_term` over rows in host memory, of which the first is at `first`.
uint64_t input_fingerprint(const Matrices& rows, int64_t first);

struct WrongScore {
  int64_t query;
  int64_t key;
  float expected;
  float observed;
};

class BlockReference {
 public:
  /// `q` has the rows from `first_query` of the sequence on. Uses the arithmetic of that kind of
  /// device. The inputs are in host memory, and must be finite for a GPU's arithmetic.
  BlockReference(const Matrices& q, const Matrices& k, int64_t first_query, bool causal,
                 DeviceKind kind);

  /// Masked scores are NaN.
  [[nodiscard]] Matrices view() {
    return Matrices::dense(scores_.data(), DType::kFloat32, 1, rows_, keys_);
  }
  [[nodiscard]] uint64_t fingerprint() const;
  /// The one wrong score that explains another fingerprint, if there is one. Weights have 32-bit
  /// factors, so an error in the lowest bits has other explanations, which flip more bits.
  [[nodiscard]] std::optional<WrongScore> explain(uint64_t observed) const;

 private:
  template <typename Visit>
  void for_each_score(Visit visit) const;
  [[nodiscard]] bool visible(int64_t row, int64_t key) const {
    return !causal_ || key <= first_query_ + row;
  }

  int64_t first_query_;
  bool causal_;
  int64_t rows_;
  int64_t keys_;
  std::vector<float> scores_;
};

}  // namespace aegis::scores
