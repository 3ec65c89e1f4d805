// What follows from a call's description alone.
#pragma once

#include "aegis/fused_attention.h"
#include "sensors/scores/kernels.h"

namespace aegis::scores {

inline constexpr const char* kOp = "aegis_sdc::attention";

/// Throws `std::invalid_argument` if the kernels do not take the call. Nothing is drawn yet.
Call call_of(Attention call, Pass pass);

/// Equal for calls whose ledgers have the same layout.
uint64_t shape_of(const Problem& problem);

/// Blocks of queries in all heads. Packed sequences count as if they were one.
int64_t blocks_of(const Problem& problem);

}  // namespace aegis::scores
