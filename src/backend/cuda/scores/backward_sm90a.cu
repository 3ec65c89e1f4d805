#include "backend/cuda/scores/backward.cuh"

namespace aegis::gpu::flash {

BackwardKernel backward_kernel(Variant variant) { return backward::kernel_for<false>(variant); }

}  // namespace aegis::gpu::flash
