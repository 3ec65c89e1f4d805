#include "backend/cuda/scores/forward.cuh"

namespace aegis::gpu::flash {

ForwardKernel forward_drill_kernel(Variant variant) { return forward::kernel_for<true>(variant); }

}  // namespace aegis::gpu::flash
