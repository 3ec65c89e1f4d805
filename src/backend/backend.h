// What every sensor needs from a device. A sensor's own kernels have an interface beside the
// sensor.
#pragma once

#include <memory>
#include <memory_resource>
#include <string>

#include "core/matrices.h"
#include "core/outbox.h"
#include "inject/fault.h"

namespace aegis {

/// What an operator or a vendor needs to find the part. Unknown fields are empty.
struct DeviceIdentity {
  std::string model;
  std::string uuid;  ///< As nvidia-smi and dcgm-exporter spell it: "GPU-" and 8-4-4-4-12 digits.
  std::string pci_bus_id;  ///< Likewise: "00000000:1B:00.0".
  std::string serial;
  std::string driver;
  int compute_capability = 0;  ///< 90 on Hopper.
  int sms = 0;
};

/// One device. Methods that take a stream only enqueue work, unless they say otherwise, and accept
/// both device memory and `shared_memory()`. They throw on failure, leave the calling thread's
/// current device as it was, and may be called from several threads.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual Device device() const = 0;
  [[nodiscard]] virtual const DeviceIdentity& identity() const = 0;
  /// Zeroed at the start, and valid as long as the back end.
  [[nodiscard]] virtual Outbox outbox() const = 0;
  /// Host memory that kernels can read and write, for blocks of up to 1 MB. Any thread may release
  /// a block, and that makes no call into the driver.
  virtual std::pmr::memory_resource& shared_memory() = 0;

  /// A digest of the calling thread's settings that change results, beside the host's `Mode`.
  [[nodiscard]] virtual uint64_t thread_mode() const { return 0; }

  /// Whether the stream is being recorded into a CUDA graph.
  virtual bool capturing(Stream stream) = 0;

  virtual void fill(void* data, uint8_t byte, size_t bytes, Stream stream) = 0;
  /// Copies the bits. The views have the same shape and type.
  virtual void copy(const Matrices& to, const Matrices& from, Stream stream) = 0;
  /// Sets `*differ` to 1 if any bit differs, and otherwise leaves it.
  virtual void compare(const Matrices& a, const Matrices& b, uint32_t* differ, Stream stream) = 0;
  /// Applies the fault to every element that it hits, whatever its stage.
  virtual void spoil(const Matrices& target, const Fault& fault, Stream stream) = 0;
  /// Sets `*done` to 1 once the host can see all that the stream wrote before.
  virtual void signal(uint32_t* done, Stream stream) = 0;

  /// Writes the device's clock, which is never 0, when the stream gets here.
  virtual void stamp(uint64_t* nanoseconds, Stream stream) = 0;

  /// Copies to ordinary host memory and waits for it. For drills only.
  virtual void download(void* to, const void* from, size_t bytes, Stream stream) = 0;
  /// Waits for every stream of the device.
  virtual void synchronize() = 0;
};

std::unique_ptr<Backend> make_cpu_backend(size_t arena_bytes);

/// Throws if the device cannot be used, or if the library was built without CUDA.
std::unique_ptr<Backend> make_cuda_backend(int index, size_t arena_bytes);
/// Stream-ordered device memory, for a host with no allocator of its own.
std::shared_ptr<void> allocate_cuda(int index, size_t bytes, Stream stream);

}  // namespace aegis
