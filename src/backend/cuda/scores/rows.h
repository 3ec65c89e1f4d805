// The passes over rows before and after the two main kernels. The device's context must be current.
#pragma once

#include "backend/cuda/scores/params.h"

namespace aegis::gpu::flash {

struct QueryParams {
  scores::Backward call;
  Schedule schedule;
  Workspace workspace;
  float scale;  ///< What dQ in the workspace still lacks.
};

void load_row_kernels();

/// Sets up the workspace: each query's statistics, and a dQ of zero. Takes the identities' sums
/// over O and dO.
void launch_prepare(const QueryParams& p, Stream stream, bool starts_early);
/// Rounds and stores dQ, and takes the identities' sums over Q and dQ.
void launch_finish(const QueryParams& p, Stream stream, bool starts_early);

/// Scales dQ in the workspace, and applies the call's strike to it.
using StrikeKernel = void (*)(QueryParams);
StrikeKernel grad_q_drill_kernel();

}  // namespace aegis::gpu::flash
