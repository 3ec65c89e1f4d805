// The comparison after a backward pass, and its flag, written once for host and device.
//
// A back end runs these steps in order:
//   1. `assess` for each group, shared among any number of threads, whose parts it `merge`s.
//   2. `qualify` once for each group, which gives `Judgement::assessments[group]`.
//   3. If any of those is `flagged`: `choose`, and `Outbox::claim` for the flag's `evidence_bytes`.
//   4. If there is room, a copy of each present view of `evidence_of` to where `move_to` puts it.
//   5. `Outbox::post`.
#pragma once

#include "sensors/attention/kernels.h"
#include "sensors/scores/sums.h"

namespace aegis::scores {

/// What the comparison found in one group.
struct Assessment {
  static constexpr int64_t kNoBlock = INT64_MAX;

  attention::Scores identities;
  int64_t mismatches = 0;
  /// The first block whose fingerprints differ, as block * heads in the group + head in the group.
  int64_t first = kNoBlock;

  AEGIS_HD void merge(const Assessment& other) {
    for (int i = 0; i < attention::kIdentities; ++i)
      identities.of[i] = fmax(identities.of[i], other.identities.of[i]);
    mismatches += other.mismatches;
    first = least(first, other.first);
  }
};

/// Everything about a check that its verification needs.
struct Ticket {
  Problem problem;
  Arithmetic arithmetic;
  /// Whether the backward pass was given the very memory that the forward pass read and wrote.
  bool same_memory = true;
  /// Whether the site had a check in an earlier step.
  bool proven = false;
  /// Whether the ledger is that of a checkpoint's first pass, and its recomputation has another.
  bool recomputed = false;
  float widening = 1;
  uint32_t site = 0;
  int64_t step = 0;
};

struct Judgement {
  Ticket ticket;
  Draw draw;
  Ledger ledger;
  /// As the backward pass left them.
  const uint64_t* scores = nullptr;
  const double* sums = nullptr;
  const uint32_t* notes = nullptr;
  /// Room for one for each group, in device memory.
  Assessment* assessments = nullptr;
  Outbox outbox;
};

/// A call posts at most one. A mismatch goes before any identity.
struct Flag {
  Ticket ticket;
  Group group;
  Assessment assessment;
  int64_t flagged_groups = 0;
  /// For a mismatch: the block, with its head counted in the group, and its fingerprints.
  int64_t head = 0;
  int64_t block = 0;
  uint64_t forward = 0;
  uint64_t backward = 0;
  uint64_t queries = 0;
  uint64_t keys = 0;

  [[nodiscard]] AEGIS_HD bool mismatch() const { return assessment.mismatches > 0; }
};

/// The rounding of P and dS drops out of some identities, which then see only the accumulators'.
AEGIS_HD double tolerance_of(int identity, const Ticket& ticket, const Group& group) {
  attention::Rounding rounding = rounding_of(ticket.problem.dtype());
  if (identity == attention::kQueries ||
      (ticket.arithmetic.row_sums && identity != attention::kOutputs)) {
    rounding.unit = ticket.arithmetic.unit;
  }
  const int64_t shared = ticket.problem.heads / ticket.problem.kv_heads;
  const int64_t steps = shared * ceil_div(group.queries, 16) + ceil_div(group.keys, 16);
  rounding.unit += ticket.arithmetic.drift * static_cast<double>(steps);
  return attention::tolerance_of(identity, group, rounding);
}

/// The sums were made in fp32. A huge wrong value overflows its own tolerance, which must not hide
/// it, and terms near 1e-17 have no energy to judge by.
AEGIS_HD double channel_score(const double* sums, int stride, int identity, double tolerance) {
  const double energy = sums[(attention::kEnergy + identity) * stride];
  if (!is_finite(energy)) return INFINITY;
  return energy < 1e-33 ? 0 : attention::score_of(sums, stride, identity, tolerance);
}

/// The part of one of `threads` threads.
AEGIS_HD Assessment assess(const Judgement& judgement, int64_t index, int thread, int threads) {
  const Problem& problem = judgement.ticket.problem;
  const Group group = problem.group(index);
  Assessment part;
  if (!judgement.draw.picks(index) || group.queries == 0) return part;
  const int64_t shared = problem.heads / problem.kv_heads;
  for (int64_t i = thread; i < shared * ceil_div(group.queries, kBlockQueries); i += threads) {
    const int64_t slot =
        Ledger::slot(problem, group, group.kv_head * shared + i % shared, i / shared);
    if (judgement.ledger.scores[slot] != judgement.scores[slot]) part.merge({{}, 1, i});
  }
  part.identities.of[attention::kOutputs] = bits_as<double>(judgement.ledger.outputs[index]);
  const auto width = static_cast<int>(problem.width);
  const double* sums = judgement.sums + index * attention::kSums * width;
  for (int identity = 0; identity < attention::kIdentities; ++identity) {
    const double tolerance = tolerance_of(identity, judgement.ticket, group);
    double& worst = part.identities.of[identity];
    for (int channel = thread; channel < width; channel += threads)
      worst = fmax(worst, channel_score(sums + channel, width, identity, tolerance));
  }
  return part;
}

/// Keeps what counts of a group's merged parts, and tallies a group that cannot be judged.
AEGIS_HD Assessment qualify(const Judgement& judgement, int64_t index, Assessment merged) {
  using attention::Finiteness;
  const uint32_t notes = judgement.notes[index];
  const Finiteness state = attention::finiteness(notes, true);
  // In fp16, gradients overflow routinely.
  const bool overflowed = judgement.ticket.problem.dtype() == DType::kFloat16 &&
                          state == Finiteness::kWrong && (notes & attention::kBadForward) == 0;
  const bool excused = state == Finiteness::kExcused || overflowed;
  if (excused && !judgement.ticket.recomputed)
    judgement.outbox.count(SensorId::kScores, Tally::kNonFinite, 1);
  for (int identity = 0; identity < attention::kIdentities; ++identity) {
    const bool holds = (attention::usable(attention::kAllIdentities, notes) >> identity & 1) != 0;
    if (state == Finiteness::kWrong) merged.identities.of[identity] = INFINITY;
    if (excused || !holds) merged.identities.of[identity] = 0;
  }
  // The forward pass's own check stands, even if a wrong O has spoilt dO.
  double& outputs = merged.identities.of[attention::kOutputs];
  outputs = fmax(outputs, bits_as<double>(judgement.ledger.outputs[index]));
  return merged;
}

AEGIS_HD bool flagged(const Judgement& judgement, int64_t index) {
  const Assessment& assessment = judgement.assessments[index];
  return assessment.mismatches > 0 || assessment.identities.worst() > judgement.ticket.widening;
}

/// For one thread, and only if some group is flagged.
AEGIS_HD Flag choose(const Judgement& judgement) {
  const Problem& problem = judgement.ticket.problem;
  Flag flag;
  int64_t chosen = 0;
  for (int64_t index = 0; index < problem.groups(); ++index) {
    if (!flagged(judgement, index)) continue;
    ++flag.flagged_groups;
    const Assessment& other = judgement.assessments[index];
    if (flag.mismatch()) continue;
    if (other.mismatches > 0 || other.identities.worst() > flag.assessment.identities.worst()) {
      flag.assessment = other;
      chosen = index;
    }
  }
  flag.ticket = judgement.ticket;
  flag.group = problem.group(chosen);
  if (!flag.mismatch()) return flag;
  const int64_t shared = problem.heads / problem.kv_heads;
  flag.head = flag.assessment.first % shared;
  flag.block = flag.assessment.first / shared;
  const int64_t slot =
      Ledger::slot(problem, flag.group, flag.group.kv_head * shared + flag.head, flag.block);
  flag.forward = judgement.ledger.scores[slot];
  flag.backward = judgement.scores[slot];
  flag.queries = judgement.ledger.queries[slot];
  flag.keys = judgement.ledger.keys[chosen];
  return flag;
}

/// For a mismatch, the block's rows of Q and all of K. Otherwise the whole group.
AEGIS_HD attention::GroupViews evidence_of(const Flag& flag) {
  const attention::GroupViews all = flag.ticket.problem.views(flag.group);
  if (!flag.mismatch()) return all;
  attention::GroupViews views;
  views.parts[attention::kK] = all[attention::kK];
  Matrices& q = views.parts[attention::kQ] = all[attention::kQ];
  const int64_t first = flag.block * kBlockQueries;
  q.data = q.address({flag.head, first, 0});
  q.batch = 1;
  q.rows = least(kBlockQueries, q.rows - first);
  return views;
}

AEGIS_HD int64_t evidence_bytes(const Flag& flag) { return evidence_of(flag).evidence_bytes(); }

}  // namespace aegis::scores
