// NVIDIA's management library, which may be missing, and is looked up at run time.
#pragma once

#include <string>

namespace aegis::gpu {

/// NVML counts its users, so the program's own use goes on.
class Nvml {
 public:
  // From nvml.h.
  static constexpr int kSuccess = 0;
  static constexpr int kNotSupported = 3;

  Nvml() : started_(call("nvmlInit_v2") == kSuccess) {}
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() {
    if (started_) call("nvmlShutdown");
  }

  /// The function's status, or -1 if there is no such function or NVML did not start.
  template <typename... Arguments>
  int operator()(const char* name, Arguments... arguments) const {
    return started_ ? call(name, arguments...) : -1;
  }

  /// Null if it does not know the device.
  [[nodiscard]] void* device(const std::string& pci_bus_id) const;

 private:
  static void* find(const char* name);

  template <typename... Arguments>
  static int call(const char* name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(find(name));
    return function != nullptr ? function(arguments...) : -1;
  }

  bool started_;
};

}  // namespace aegis::gpu
