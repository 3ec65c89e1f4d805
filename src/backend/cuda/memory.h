// Memory that lives as long as a back end.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <memory_resource>
#include <mutex>
#include <vector>

#include "backend/cuda/context.h"

namespace aegis::gpu {

/// Owns allocations until it is destroyed, because freeing one waits for the whole device. As a
/// memory resource it deals out pinned blocks of up to 1 MB, and recycles them by size.
class Memory final : public std::pmr::memory_resource {
 public:
  explicit Memory(Context context) : context_(context) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() override;

  /// Zeroed host memory that has the same address on the device.
  std::byte* pinned(size_t bytes);
  /// Device memory, with these contents or zeros. Waits for one small copy on a stream of its own.
  std::byte* on_device(size_t bytes, const void* contents = nullptr);

  /// Never frees anything. A CUDA graph may hold our addresses, and run after we are gone.
  void keep_forever() { forever_ = true; }

 private:
  static constexpr int kLeastShift = 6;
  static constexpr int kMostShift = 20;

  struct FreeBlock {
    FreeBlock* next;
  };

  static int shift_of(size_t bytes, size_t alignment);
  void* take(int shift);

  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* block, size_t bytes, size_t alignment) override;
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  Context context_;
  std::atomic<bool> forever_ = false;
  std::mutex mutex_;  ///< Never held across a call into the driver.
  std::vector<void*> pinned_;
  std::vector<void*> on_device_;
  std::array<FreeBlock*, kMostShift + 1> free_{};
  void* slab_ = nullptr;
  size_t slab_bytes_ = 0;
};

}  // namespace aegis::gpu
