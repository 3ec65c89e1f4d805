// The passes over rows before and after the two main kernels. The device's context must be current.
#pragma once

#include "backend/cuda/scores/params.h"

namespace aegis::gpu::flash {

struct InputParams {
  scores::Forward call;
  Schedule queries;
  Schedule keys;
};

struct QueryParams {
  scores::Backward call;
  Schedule schedule;
  Workspace workspace;
  float scale;  ///< What dQ in the workspace still lacks.
};

void load_row_kernels();

/// Adds the fingerprints of Q and K to the ledger.
void launch_input_prints(const InputParams& p, Stream stream);
/// Sets up the workspace: each query's statistics, and a dQ of zero.
void launch_prepare(const QueryParams& p, Stream stream);
/// Rounds and stores dQ, and takes the identities' sums over queries.
void launch_finish(const QueryParams& p, Stream stream);

/// Scales dQ in the workspace, and applies the call's strike to it.
using StrikeKernel = void (*)(QueryParams);
StrikeKernel grad_q_drill_kernel();

}  // namespace aegis::gpu::flash
