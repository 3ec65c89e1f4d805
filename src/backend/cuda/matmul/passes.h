// The own and wide routes' pass over memory. The device's context must be current.
#pragma once

#include "backend/cuda/matmul/workspace.h"

namespace aegis::gpu {

/// With `round`, writes the output from the accumulators. With a workspace, fills it for the judge.
void launch_pass(const Job& job, bool round, const Workspace& workspace, Stream stream);

}  // namespace aegis::gpu
