// Times stretches of a GPU's streams, with no wait and no call into the driver for the results.
#pragma once

#include <array>
#include <optional>

#include "backend/backend.h"

namespace aegis {

/// Not thread-safe. The back end owns the memory, so a late kernel may outlive this.
class Stamps {
 public:
  static constexpr int kSlots = 256;

  struct Slot {
    uint64_t start = 0;
    uint64_t end = 0;
  };

  explicit Stamps(Backend& backend)
      : slots_(std::pmr::polymorphic_allocator<Slot>(&backend.shared_memory()).allocate(kSlots)) {}

  /// Null if the device is too far behind.
  Slot* claim() {
    for (int tries = 0; tries < kSlots; ++tries) {
      next_ = (next_ + 1) % kSlots;
      if (!std::exchange(taken_[next_], true)) return &(slots_[next_] = {});
    }
    return nullptr;
  }

  static bool started(const Slot& slot) { return Outbox::load(&slot.start) != 0; }

  /// Frees the slot once it has its result.
  std::optional<double> take_seconds(const Slot& slot) {
    const uint64_t end = Outbox::load(&slot.end);
    const uint64_t start = Outbox::load(&slot.start);
    if (start == 0 || end == 0) return std::nullopt;
    taken_[&slot - slots_] = false;
    return end > start ? static_cast<double>(end - start) * 1e-9 : 0;
  }

 private:
  Slot* slots_;
  std::array<bool, kSlots> taken_{};
  int next_ = 0;
};

}  // namespace aegis
