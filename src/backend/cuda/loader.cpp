#include "backend/cuda/loader.h"

#include <utility>

namespace aegis::gpu {
namespace {

constinit const KernelLoader* first = nullptr;

}  // namespace

KernelLoader::KernelLoader(void (*load)(), int compute_capability) noexcept
    : load_(load), compute_capability_(compute_capability), next_(std::exchange(first, this)) {}

void KernelLoader::load_all(int compute_capability) {
  for (const KernelLoader* loader = first; loader != nullptr; loader = loader->next_) {
    if (loader->compute_capability_ == 0 || loader->compute_capability_ == compute_capability)
      loader->load_();
  }
}

}  // namespace aegis::gpu
