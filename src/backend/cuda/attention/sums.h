// The attention sensor's pass over memory.
#pragma once

#include "sensors/attention/kernels.h"

namespace aegis::gpu {

/// The sums of a range of head groups. Each group's rows are cut into slices, one for each CTA.
struct SliceSums {
  /// Short slices keep sums in fp32 accurate, and long ones keep this table small.
  static constexpr int64_t kLeastRows = 512;

  attention::GroupRange range;
  int64_t slices = 0;
  int channels = 0;
  double* sums = nullptr;     ///< (groups, slices, kSums, channels)
  uint32_t* notes = nullptr;  ///< (groups, slices)

  /// A short sequence uses only the first few.
  [[nodiscard]] AEGIS_HD int64_t slices_for(const attention::Problem& problem, int64_t queries,
                                            int64_t keys) const {
    const int64_t rows = problem.heads / problem.kv_heads * queries;
    return least(slices, ceil_div(rows > keys ? rows : keys, kLeastRows));
  }
  [[nodiscard]] AEGIS_HD double* sums_of(int64_t slot) const {
    return sums + slot * attention::kSums * channels;
  }
};

void launch_attention_sums(const attention::Ticket& ticket, const SliceSums& table, Stream stream);

}  // namespace aegis::gpu
