// What fused attention needs from a back end.
//
// A call is an `attention::Problem` with these limits:
//   - Q, K, V, dO, O and the gradients are all bf16 or all fp16, with 64 or 128 channels.
//   - Channels are contiguous. Addresses and other strides are multiples of 16 bytes.
//   - The log-sum-exp is natural, in fp32, with contiguous queries. There is no bias.
//   - The scale is positive. `right` is -1, or 0 for a mask in which query i sees keys 0 to i.
//   - No dimension is empty, but a packed sequence may be. The caller zeroes the results of a
//     packed call, so rows that belong to no group need not be written.
//
// The bits of the scores, O and the log-sum-exp depend only on the group's own values: never on
// the draw, the strides or the rest of the batch. Nor does the draw change any gradient's rounding.
#pragma once

#include <memory>

#include "aegis/host.h"
#include "backend/backend.h"
#include "sensors/attention/problem.h"
#include "sensors/scores/fingerprint.h"

namespace aegis::scores {

using attention::Group;
using attention::Problem;

/// Which head groups are checked. Both passes get the same one.
struct Draw {
  uint64_t seed = 0;
  double rate = 0;

  [[nodiscard]] AEGIS_HD bool any() const { return rate > 0; }
  /// `group` is the index that `Problem::group` takes.
  [[nodiscard]] AEGIS_HD bool picks(int64_t group) const {
    return uniform(hash_of(seed, group)) < rate;
  }
};

/// A drill's fault. It strikes an fp32 accumulator before anything reads it, drawn or not.
struct Strike {
  /// Scores are struck before the scale, and results just before they are rounded.
  enum class Target : uint8_t { kNone, kScores, kO, kDQ, kDK, kDV };

  Target target = Target::kNone;
  Fault fault;

  /// `matrix` is sequence * heads + head, with key/value heads for dK and dV. Positions count from
  /// the start of the sequence.
  [[nodiscard]] AEGIS_HD float apply(Target what, float value, int64_t matrix, int64_t row,
                                     int64_t col) const {
    if (what != target || !fault.hits({matrix, row, col}, -1)) return value;
    return static_cast<float>(fault.apply(value, DType::kFloat32, {matrix, row, col}));
  }
};

/// Where the forward pass leaves its fingerprints, in device memory. Kernels add to them.
struct Ledger {
  /// Each head has this many slots. In a packed call some stay unused.
  AEGIS_HD static int64_t slots_per_head(const Problem& problem) {
    const int64_t blocks = ceil_div(problem.queries, kBlockQueries);
    return problem.packed() ? blocks + problem.sequences() : blocks * problem.batch;
  }
  AEGIS_HD static int64_t slots(const Problem& problem) {
    return problem.heads * slots_per_head(problem);
  }
  /// `head` counts among all query heads, and `block` from the start of the sequence.
  AEGIS_HD static int64_t slot(const Problem& problem, const Group& group, int64_t head,
                               int64_t block) {
    const int64_t first = problem.packed()
                              ? group.first_query / kBlockQueries + group.sequence
                              : group.sequence * ceil_div(problem.queries, kBlockQueries);
    return head * slots_per_head(problem) + first + block;
  }

  AEGIS_HD static int64_t words(const Problem& problem) {
    return 2 * (slots(problem) + problem.groups());
  }
  AEGIS_HD static Ledger at(uint64_t* words, const Problem& problem) {
    uint64_t* by_group = words + 2 * slots(problem);
    return {words, words + slots(problem), by_group, by_group + problem.groups()};
  }

  uint64_t* scores = nullptr;   ///< By slot.
  uint64_t* queries = nullptr;  ///< By slot: the sum of `input_term` over the block's rows of Q.
  uint64_t* keys = nullptr;     ///< By group: the same over all rows of K, masked or not.
  /// By group, if the back end checks O's accumulators: the bits of a double, which is the worst
  /// row's residual over its tolerance.
  uint64_t* outputs = nullptr;
};

struct Call {
  Problem problem;
  Draw draw;
  Strike strike;
  /// For the replay of one group: the call that it was part of, in the host's memory. The size of
  /// that call may decide the order of the sums in dK and dV.
  const Problem* original = nullptr;

  [[nodiscard]] AEGIS_HD bool causal() const { return problem.rule.right == 0; }
};

/// Reads Q, K and V, and writes O and the log-sum-exp.
struct Forward : Call {
  /// Zeroed by the caller. Null if nothing is drawn.
  Ledger ledger;
};

/// Reads those five and dO, and writes dQ, dK and dV.
struct Backward : Call {
  /// These three are in device memory, zeroed by the caller, and null if nothing is drawn.
  uint64_t* scores = nullptr;  ///< By slot, as in the ledger.
  double* sums = nullptr;      ///< (groups, `attention::kSums`, channels); see sums.h.
  uint32_t* notes = nullptr;   ///< By group: the union of `attention::Note`s.
};

/// How a back end's kernels compute.
struct Arithmetic {
  /// The relative error to expect of a long sum in an accumulator.
  double unit = 0x1p-24;
  /// Whether the backward pass hands `RowSums` to `query_row`.
  bool row_sums = false;
  /// Whether dQ and the sums have the same bits in every run, as all other results do.
  bool ordered = false;
  /// The most that an accumulator shrinks with every 16 terms, if it is cut toward zero.
  double drift = 0;
};

struct Judgement;

/// Methods only enqueue work, and may be called from several threads. The verifier gets a block's
/// fingerprints again by running both passes on a dense copy of its head.
class Kernels {
 public:
  Kernels() = default;
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  virtual ~Kernels() = default;

  [[nodiscard]] virtual Arithmetic arithmetic() const = 0;
  virtual void forward(const Forward& call, Stream stream) = 0;
  virtual void backward(const Backward& call, Stream stream) = 0;
  /// Runs the steps of judge.h, which may post a `Flag`.
  virtual void judge(const Judgement& judgement, Stream stream) = 0;
};

std::unique_ptr<Kernels> make_cpu_kernels(Backend& backend);
/// Null if the device has no such kernels. Workspace comes from `host.allocate`.
std::unique_ptr<Kernels> make_cuda_kernels(Backend& backend, Host& host);

}  // namespace aegis::scores
