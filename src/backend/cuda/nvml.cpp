#include "backend/cuda/nvml.h"

#include <dlfcn.h>

namespace aegis::gpu {

void* Nvml::find(const char* name) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  return library != nullptr ? dlsym(library, name) : nullptr;
}

void* Nvml::device(const std::string& pci_bus_id) const {
  void* handle = nullptr;
  const int status = (*this)("nvmlDeviceGetHandleByPciBusId_v2", pci_bus_id.c_str(), &handle);
  return status == kSuccess ? handle : nullptr;
}

}  // namespace aegis::gpu
