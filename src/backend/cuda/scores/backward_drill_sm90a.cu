#include "backend/cuda/scores/backward.cuh"

namespace aegis::gpu::flash {

BackwardKernel backward_drill_kernel(Variant variant) {
  return backward::kernel_for<true>(variant);
}

}  // namespace aegis::gpu::flash
