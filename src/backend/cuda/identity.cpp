#include "backend/cuda/identity.h"

#include <cstdio>

#include "backend/cuda/context.h"
#include "backend/cuda/nvml.h"

namespace aegis::gpu {
namespace {

std::string spell(const cudaUUID_t& uuid) {
  constexpr char kDigits[] = "0123456789abcdef";
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    const auto byte = static_cast<unsigned char>(uuid.bytes[i]);
    text += {kDigits[byte >> 4], kDigits[byte & 15]};
  }
  return text;
}

void ask_nvml(DeviceIdentity& identity) {
  const Nvml nvml;
  constexpr unsigned kRoom = 96;
  char text[kRoom] = {};
  if (nvml("nvmlSystemGetDriverVersion", text, kRoom) == Nvml::kSuccess) identity.driver = text;
  void* device = nvml.device(identity.pci_bus_id);
  if (device != nullptr && nvml("nvmlDeviceGetSerial", device, text, kRoom) == Nvml::kSuccess)
    identity.serial = text;
}

}  // namespace

DeviceIdentity identify(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the device's properties");
  int version = 0;
  check(cudaDriverGetVersion(&version), "reading the driver's version");
  char address[32];
  std::snprintf(address, sizeof address, "%08X:%02X:%02X.0", properties.pciDomainID,
                properties.pciBusID, properties.pciDeviceID);

  DeviceIdentity identity;
  identity.model = properties.name;
  identity.uuid = spell(properties.uuid);
  identity.pci_bus_id = address;
  identity.driver =
      "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  identity.compute_capability = 10 * properties.major + properties.minor;
  identity.sms = properties.multiProcessorCount;
  ask_nvml(identity);
  return identity;
}

}  // namespace aegis::gpu
