// A matmul's bundle, checked so that nothing in it can reach outside its own memory.
#pragma once

#include <optional>

#include "evidence/bundle_reader.h"
#include "sensors/matmul/kernels.h"

namespace aegis {

struct SavedCase {
  /// Throws `BadBundle`. The bundle outlives the case.
  SavedCase(const StoredBundle& bundle, Device device);

  /// The call has no memory. An operand whose elements overlapped is given a dense layout.
  Ticket ticket;
  Operands block;
  Position origin;
  /// For a product: what the reference may assume of the kernel that computed the saved output.
  std::optional<uint8_t> bound_fraction_bits;
};

}  // namespace aegis
