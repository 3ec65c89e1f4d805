#include "backend/cuda/scores/forward.cuh"

namespace aegis::gpu::flash {

ForwardKernel forward_kernel(Variant variant) { return forward::kernel_for<false>(variant); }

}  // namespace aegis::gpu::flash
