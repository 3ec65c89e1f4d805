#include <stdexcept>

#include "sensors/product/kernels.h"

namespace aegis {

std::unique_ptr<ProductKernels> make_cuda_product_kernels(int /*index*/) {
  throw std::runtime_error("this build has no CUDA back end");
}

}  // namespace aegis
