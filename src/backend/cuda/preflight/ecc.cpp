#include "backend/cuda/preflight/ecc.h"

#include "backend/cuda/nvml.h"

namespace aegis::gpu {
namespace {

// From nvml.h.
constexpr int kCorrected = 0;
constexpr int kUncorrected = 1;
constexpr int kSinceDriverLoad = 0;

}  // namespace

std::optional<EccCounters> read_ecc(const DeviceIdentity& identity) {
  const Nvml nvml;
  void* device = nvml.device(identity.pci_bus_id);
  if (device == nullptr) return std::nullopt;
  int current = 0;
  int pending = 0;
  const int status = nvml("nvmlDeviceGetEccMode", device, &current, &pending);
  if (status == Nvml::kNotSupported || (status == Nvml::kSuccess && current == 0))
    return EccCounters{};
  unsigned long long counts[2] = {};
  for (const int kind : {kCorrected, kUncorrected}) {
    if (nvml("nvmlDeviceGetTotalEccErrors", device, kind, kSinceDriverLoad, &counts[kind]) !=
        Nvml::kSuccess) {
      return std::nullopt;
    }
  }
  return EccCounters{true, counts[kCorrected], counts[kUncorrected]};
}

}  // namespace aegis::gpu
