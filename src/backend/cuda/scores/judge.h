// The steps of sensors/scores/judge.h as kernels. The device's context must be current.
#pragma once

#include "sensors/scores/judge.h"

namespace aegis::gpu::flash {

void load_judge_kernels();
void launch_judge(const scores::Judgement& judgement, Stream stream);

}  // namespace aegis::gpu::flash
