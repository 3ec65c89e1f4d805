// The copy of a flagged tile in the arena, and the letter that announces it.
#pragma once

#include "sensors/product/standing.h"

namespace aegis {

/// Where the copy lies. Every part is dense and row-major, and `ends` is that of the whole call.
/// With a null `base`, only `bytes` has a meaning.
struct PackedTile {
  ProductProblem parts;
  int64_t bytes = 0;

  AEGIS_HD PackedTile(const ProductProblem& whole, const Tile& tile, std::byte* base)
      : parts(whole.part(tile)) {
    parts.ends = whole.ends;
    const auto place = [&](Matrices& part, int element_bytes) {
      if (!part.present()) return;
      part = Matrices::dense(base == nullptr ? nullptr : base + bytes, part.dtype, 1, part.rows,
                             part.cols);
      bytes += round_up(part.size() * element_bytes, 16);
    };
    place(parts.a.values, parts.a.element_bytes());
    place(parts.b.values, parts.b.element_bytes());
    place(parts.a.scales, sizeof(float));
    place(parts.b.scales, sizeof(float));
    place(parts.addend, size_of(parts.addend.dtype));
    place(parts.out, size_of(parts.out.dtype));
    place(parts.ends, sizeof(int32_t));
  }
};

AEGIS_HD void copy_values(const Factor& to, const Factor& from, Share share) {
  if (!from.values.present()) return;
  for (int64_t i = share.index; i < from.values.size(); i += share.of) {
    const Position at = from.values.position(i);
    if (from.fp8 != Fp8::kNone) {
      *to.address(at) = *from.address(at);
    } else {
      store_bits(to.address(at), to.values.dtype, from.values.bits(at));
    }
  }
}

AEGIS_HD void copy_factor(const Factor& to, const Factor& from, Share share) {
  copy_values(to, from, share);
  copy_values({to.scales}, {from.scales}, share);
}

/// For one thread. The claim has no letter if there is nothing to post.
AEGIS_HD Outbox::Claim conclude_job(const ProductJob& job, const Standing& standing) {
  const ProductProblem& problem = job.ticket.problem;
  if (job.inspection != nullptr) {
    *job.inspection = job.records[0].sums;
    return {};
  }
  const bool flagged = standing.flagged > 0;
  const bool in_order = !flagged || problem.groups_are_in_order();
  if (const uint32_t left = standing.not_judged + (in_order ? 0 : standing.judged); left > 0)
    job.outbox.count(SensorId::kMatmul, Tally::kNonFinite, left);
  if (!flagged || !in_order) return {};
  return job.outbox.claim(SensorId::kMatmul,
                          PackedTile(problem, problem.tile(standing.worst), nullptr).bytes);
}

AEGIS_HD void copy_evidence(const ProductProblem& problem, const Tile& tile, std::byte* evidence,
                            Share share) {
  const ProductProblem from = problem.part(tile);
  const ProductProblem to = PackedTile(problem, tile, evidence).parts;
  copy_factor(to.a, from.a, share);
  copy_factor(to.b, from.b, share);
  copy_values({to.addend}, {from.addend}, share);
  copy_values({to.out}, {from.out}, share);
  copy_values({to.ends}, {problem.ends}, share);
}

AEGIS_HD ProductFlag flag_for(const ProductJob& job, const Standing& standing) {
  ProductFlag flag{job.ticket,
                   job.ticket.problem.tile(standing.worst),
                   job.records[standing.worst].sums,
                   standing.worst_score,
                   standing.flagged,
                   standing.judged};
  if (job.draw != nullptr) flag.ticket.take(*job.draw);
  return flag;
}

}  // namespace aegis
