#include "backend/cuda/launch.cuh"
#include "backend/cuda/scores/rows.h"

namespace aegis::gpu::flash {
namespace {

__global__ void __launch_bounds__(kThreads) strike_kernel(const __grid_constant__ QueryParams p) {
  const Problem& problem = p.call.problem;
  const Tile tile = p.schedule.tile(problem, static_cast<int>(blockIdx.x));
  const auto width = static_cast<int>(problem.width);
  float* grad_q = p.workspace.grad_q + static_cast<size_t>(tile.slot) * kTile * width;
  for (auto i = static_cast<int>(threadIdx.x); i < tile.rows * width; i += kThreads) {
    float& value = grad_q[grad_q_index(width, i / width, i % width)];
    value = p.call.strike.apply(scores::Strike::Target::kDQ, p.scale * value,
                                tile.group.sequence * problem.heads + tile.head,
                                tile.first + i / width, i % width);
  }
}

}  // namespace

StrikeKernel grad_q_drill_kernel() { return strike_kernel; }

}  // namespace aegis::gpu::flash
