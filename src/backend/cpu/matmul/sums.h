// The sums of every block of one job.
#pragma once

#include <vector>

#include "backend/cpu/matmul/passes.h"
#include "sensors/matmul/kernels.h"

namespace aegis::cpu {

/// Returns them in row-major order, and on the wide route writes the output on the way. Every view
/// must have a unit stride, and on the wide route the addend's rows must be contiguous.
std::vector<BlockSums> sum_blocks(const Job& job, const Passes& passes);

/// The score of the job's block `index`. The products' energy in `sums` is an estimate, and far too
/// low where an operand is of rank one and the weights happen to cancel it. So a block that seems
/// to be over its tolerance gets that energy from its operands, and is scored again.
double score_block(const Job& job, int64_t index, BlockSums& sums);

}  // namespace aegis::cpu
