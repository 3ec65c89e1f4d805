// The back ends of the devices that the program has used so far.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <vector>

#include "backend/backend.h"
#include "core/log.h"

namespace aegis {

class Devices {
 public:
  /// The CPU and 64 GPUs.
  static constexpr int kSlots = 65;

  using Factory = std::function<std::unique_ptr<Backend>(Device)>;

  Devices(size_t arena_bytes, Warnings& warnings);
  Devices(Factory factory, Warnings& warnings)
      : factory_(std::move(factory)), warnings_(warnings) {}

  static int slot(Device device) { return device.kind == DeviceKind::kCpu ? 0 : 1 + device.index; }

  /// Starts the back end on first use. Null, after a warning, if the device cannot be checked.
  Backend* get(Device device);
  [[nodiscard]] std::vector<Backend*> started() const;

  /// Waits for every device. Throws if one does not finish within the limit, if there is a limit.
  void synchronize();
  /// For the end of a job, when a collective may be waiting for a rank that has died.
  void limit_waits(std::chrono::seconds limit) { wait_limit_ = limit; }

 private:
  struct Entry {
    std::once_flag once;
    std::unique_ptr<Backend> owner;
    std::atomic<Backend*> backend = nullptr;
  };

  Factory factory_;
  Warnings& warnings_;
  std::array<Entry, kSlots> entries_;
  std::atomic<std::chrono::seconds> wait_limit_{};
};

}  // namespace aegis
