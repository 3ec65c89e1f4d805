// How a firing's random bits become a fault, for the host and for a device that aims by itself.
#pragma once

#include "inject/fault.h"

namespace aegis {

AEGIS_HD uint32_t random_mask(int bits, uint64_t draw) {
  uint32_t mask = 0;
  for (uint64_t turn = 0; bits > 0; ++turn) {
    const uint32_t bit = 1U << hash_of(draw, turn) % 32;
    bits -= (mask & bit) == 0 ? 1 : 0;
    mask |= bit;
  }
  return mask;
}

/// Anchors the fault `attempt` elements past a random one, and says whether it changes that value.
AEGIS_HD bool try_place(Fault& fault, const Matrices& clean, DType dtype, uint64_t draw,
                        int64_t attempt) {
  const auto first = static_cast<int64_t>(hash_of(draw, 1) % clean.size());
  fault.anchor = clean.position((first + attempt) % clean.size());
  if (fault.shape == Fault::Shape::kPartOfBlock) {
    const double share = 0.2 + 0.55 * uniform(hash_of(draw, 2));
    fault.extent = static_cast<int64_t>(ceil(share * static_cast<double>(fault.block_size())));
  }
  const double value = clean.value(fault.anchor);
  if (!is_finite(value)) return false;
  alignas(double) std::byte spoilt[sizeof(double)];
  store_value(spoilt, dtype, fault.apply(value, dtype, fault.anchor));
  return load_value(spoilt, dtype) != value;
}

}  // namespace aegis
