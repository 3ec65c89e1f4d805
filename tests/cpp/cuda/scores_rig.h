// Fused attention on the emulated device, with references to try it on.
#pragma once

#include "rig.h"
#include "sensors/scores/judge.h"

namespace aegis::emulator {

struct Shape {
  DType dtype = DType::kBFloat16;
  int64_t width = 64;
  bool causal = true;
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t queries = 150;
  int64_t keys = 150;
  /// For a packed call.
  std::vector<int32_t> query_starts = {};
  std::vector<int32_t> key_starts = {};
};

class ScoresRig : public Rig {
 protected:
  static constexpr scores::Draw kAll{.seed = 1, .rate = 1};

  /// Random inputs and results full of NaN. Heads are interleaved, as a projection leaves them.
  void make(const Shape& shape);

  void forward(scores::Draw draw = kAll, const scores::Strike& strike = {});
  void backward(scores::Draw draw = kAll, const scores::Strike& strike = {});
  /// Of the last two passes.
  std::optional<scores::Flag> judge(scores::Draw draw = kAll);

  /// Compares every result with fp64, and checks that no other row was written.
  void expect_right_results() const;
  /// Compares every fingerprint of both passes with its definition.
  void expect_right_prints() const;

  [[nodiscard]] Matrices view(int part, int64_t group = 0) const {
    return problem_.view(part, problem_.group(group));
  }
  [[nodiscard]] std::vector<uint64_t> bits_of(std::initializer_list<int> parts) const;

  Shape shape_;
  attention::Problem problem_;
  Matrices whole_[attention::kParts];
  std::unique_ptr<scores::Kernels> fused_;
  std::vector<uint64_t> ledger_words_;
  scores::Ledger ledger_;
  std::vector<uint64_t> backward_prints_;
  std::vector<double> sums_;
  std::vector<uint32_t> notes_;
};

}  // namespace aegis::emulator
