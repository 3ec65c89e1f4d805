#include "evidence/workers.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <new>

namespace aegis {
namespace {

using Counter = std::atomic<int64_t>;
static_assert(Counter::is_always_lock_free, "processes share it");

/// A forked child sees the same memory, and so do its own children. Null if there is none.
Counter* new_shared_counter() noexcept {
  void* memory =
      mmap(nullptr, sizeof(Counter), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? nullptr : new (memory) Counter(0);
}

// Made when the library is loaded, because workers may be forked before their parent computes.
Counter* const kWorkers = new_shared_counter();
const pid_t kAncestor = getpid();

std::atomic<bool>& surplus() {
  static std::atomic<bool> flag = false;
  return flag;
}

}  // namespace

void start_counting_workers() {
  if (kWorkers == nullptr) return;
  if (getpid() == kAncestor) {
    *kWorkers = 0;
  } else {
    surplus() = ++*kWorkers > kMostRecordedWorkers;
  }
}

bool is_surplus_worker() { return surplus(); }

int64_t surplus_workers() {
  if (kWorkers == nullptr || getpid() != kAncestor) return 0;
  return std::max<int64_t>(*kWorkers - kMostRecordedWorkers, 0);
}

}  // namespace aegis
