#include <stdexcept>

#include "graphs/kernels.h"

namespace aegis {

std::unique_ptr<GraphKernels> make_cuda_graph_kernels(int /*index*/) {
  throw std::runtime_error("this build has no CUDA back end");
}

}  // namespace aegis
