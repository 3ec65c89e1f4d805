#include "backend/devices.h"

#include <future>
#include <stdexcept>
#include <thread>
#include <tuple>

#include "core/text.h"

namespace aegis {

Devices::Devices(size_t arena_bytes, Warnings& warnings)
    : Devices(
          [arena_bytes](Device device) {
            return device.kind == DeviceKind::kCpu ? make_cpu_backend(arena_bytes)
                                                   : make_cuda_backend(device.index, arena_bytes);
          },
          warnings) {}

Backend* Devices::get(Device device) {
  if (device.index < 0 || slot(device) >= kSlots) return nullptr;
  Entry& entry = entries_[slot(device)];
  if (Backend* backend = entry.backend) return backend;
  std::call_once(entry.once, [&] {
    try {
      entry.owner = factory_(device);
      entry.backend = entry.owner.get();
    } catch (const std::exception& error) {
      warnings_.warn(concat("NOTHING ON ", to_string(device), " IS BEING CHECKED"), error.what());
    }
  });
  return entry.backend;
}

void Devices::synchronize() {
  const std::chrono::seconds limit = wait_limit_;
  for (Backend* backend : started()) {
    if (limit.count() == 0 || backend->device().kind == DeviceKind::kCpu) {
      backend->synchronize();
      continue;
    }
    // The driver's wait has no time limit, so another thread does it.
    std::packaged_task<void()> wait([backend] { backend->synchronize(); });
    std::future<void> done = wait.get_future();
    std::thread(std::move(wait)).detach();
    if (done.wait_for(limit) == std::future_status::timeout) {
      // That thread still uses the back end, and freeing its memory would wait too.
      std::ignore = entries_[slot(backend->device())].owner.release();
      throw std::runtime_error(
          concat(to_string(backend->device()), " is still busy after ", limit.count(), " s"));
    }
    done.get();
  }
}

std::vector<Backend*> Devices::started() const {
  std::vector<Backend*> backends;
  for (const Entry& entry : entries_) {
    if (Backend* backend = entry.backend) backends.push_back(backend);
  }
  return backends;
}

}  // namespace aegis
