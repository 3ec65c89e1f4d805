// What the scores of a product's tiles come to, for host and device.
#pragma once

#include "sensors/product/kernels.h"

namespace aegis {

/// One of several threads that divide a piece of work.
struct Share {
  int64_t index = 0;
  int64_t of = 1;
};

struct Standing {
  double worst_score = 0;
  int64_t worst = 0;
  uint32_t flagged = 0;
  uint32_t judged = 0;
  uint32_t not_judged = 0;

  AEGIS_HD void add(const Standing& other) {
    if (other.worst_score > worst_score) {
      worst_score = other.worst_score;
      worst = other.worst;
    }
    flagged += other.flagged;
    judged += other.judged;
    not_judged += other.not_judged;
  }
};

AEGIS_HD Standing rank_tiles(const ProductJob& job, Share share) {
  Standing standing;
  const int64_t tiles = job.ticket.problem.tiles();
  for (int64_t slot = share.index; slot < tiles; slot += share.of) {
    const TileRecord& record = job.records[slot];
    const bool judged = record.score != kNotJudged;
    if (record.exists) standing.add({record.score, slot, record.score > 1, judged, !judged});
  }
  return standing;
}

}  // namespace aegis
