// The last kernel of every route. The device's context must be current.
#pragma once

#include "backend/cuda/matmul/workspace.h"

namespace aegis::gpu {

/// False if it was built only for an older architecture.
bool judge_can_start_early();

/// Completes each block's sums from the workspace, and then judges or inspects.
void launch_judge(const Job& job, const Workspace& workspace, const Outbox& outbox,
                  bool starts_early, Stream stream);

}  // namespace aegis::gpu
