#include <sched.h>
#include <sys/mman.h>

#include <mutex>
#include <system_error>
#include <thread>

#include "backend/cpu/preflight/room.h"

// The thread sanitizer crashes in the code that picks a clone, which runs before it has started.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define AEGIS_WIDEST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define AEGIS_WIDEST
#endif

namespace aegis {
namespace {

/// Sweeps one page. Each word is read once, so `differences` also shows an error that a second
/// read would not repeat. Returns their union.
AEGIS_WIDEST uint64_t check_and_write(uint64_t* __restrict words, uint64_t* __restrict differences,
                                      uint64_t first, Pattern expected, Pattern next) {
  uint64_t any = 0;
  uint64_t before = first * expected.step;
  uint64_t after = first * next.step;
#pragma omp simd reduction(| : any) linear(before : expected.step) linear(after : next.step)
  for (int64_t i = 0; i < kPageWords; ++i) {
    any |= differences[i] = words[i] ^ before ^ expected.mask;
    words[i] = after ^ next.mask;
    before += expected.step;
    after += next.step;
  }
  return any;
}

class CpuMemoryKernels final : public MemoryKernels {
 public:
  MemoryRoom room() override { return cpu::memory_room(); }

  std::shared_ptr<void> allocate(int64_t bytes) override {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "no memory");
    madvise(data, bytes, MADV_HUGEPAGE);
    madvise(data, bytes, MADV_DONTDUMP);
    // Where the limits allow it, this keeps the pages out of swap.
    mlock2(data, bytes, MLOCK_ONFAULT);
    return {data, [bytes](void* block) { munmap(block, bytes); }};
  }

  /// On threads of its own, since OpenMP is held to one for the compute test. Each keeps its part
  /// from sweep to sweep.
  MismatchLog sweep(const Sweep& sweep) override {
    cpu_set_t cores;
    const int threads = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    const int64_t part = round_up(ceil_div(sweep.count, threads), kPageWords);
    log_ = {};
    {
      std::vector<std::jthread> workers;
      for (int64_t first = 0; first < sweep.count; first += part)
        workers.emplace_back([&, first] { run(sweep, first, least(first + part, sweep.count)); });
    }
    return log_;
  }

 private:
  void run(const Sweep& sweep, int64_t first, int64_t end) {
    alignas(64) uint64_t differences[kPageWords];
    const Pattern next = sweep.writes ? sweep.next : sweep.expected;
    for (; first < end; first += kPageWords) {
      uint64_t* page = sweep.words + first;
      if (!sweep.checks) {
        for (int64_t i = 0; i < kPageWords; ++i) page[i] = next.at(first + i);
      } else if (check_and_write(page, differences, first, sweep.expected, next) != 0) {
        note(sweep.expected, first, differences);
      }
    }
  }

  void note(Pattern expected, int64_t first, const uint64_t* differences) {
    const std::scoped_lock lock(mutex_);
    for (int64_t i = 0; i < kPageWords; ++i) {
      if (differences[i] != 0 && log_.count++ < MismatchLog::kKept)
        log_.kept[log_.count - 1] = {first + i, expected.at(first + i) ^ differences[i], -1};
    }
  }

  std::mutex mutex_;
  MismatchLog log_{};
};

}  // namespace

std::unique_ptr<MemoryKernels> make_cpu_memory_kernels() {
  return std::make_unique<CpuMemoryKernels>();
}

}  // namespace aegis
