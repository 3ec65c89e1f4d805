#include "sensors/scores/kernels.h"

namespace aegis::scores {

std::unique_ptr<Kernels> make_cuda_kernels(Backend& /*backend*/, Host& /*host*/) { return nullptr; }

}  // namespace aegis::scores
