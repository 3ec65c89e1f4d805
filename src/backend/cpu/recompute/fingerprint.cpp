#include <atomic>

#include "backend/cpu/parallel.h"
#include "core/outbox.h"
#include "sensors/recompute/kernels.h"

namespace aegis {
namespace {

constexpr int64_t kWordsPerShare = 1 << 14;

/// `count` adjacent words, the first of which has the index `first`.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
__attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#endif
uint64_t fold_adjacent(const std::byte* data, int64_t first, int64_t count) {
  uint64_t folded = 0;
  // Stepping the key saves one of three multiplications, which AVX2 has to build from halves.
  uint64_t key = word_key(first);
#pragma omp simd reduction(^ : folded) linear(key : kWordSpacing)
  for (int64_t i = 0; i < count; ++i) {
    uint64_t word = 0;
    memcpy(&word, data + 8 * i, 8);
    folded ^= mix(word + key);
    key += kWordSpacing;
  }
  return folded;
}

uint64_t fold(const Words& words, int64_t index, int64_t end) {
  uint64_t folded = 0;
  while (index < end) {
    const int64_t offset = 8 * index % words.run_bytes;
    const int64_t adjacent = least(end - index, (words.run_bytes - offset) / 8);
    if (adjacent > 0) {
      folded ^= fold_adjacent(words.run(8 * index / words.run_bytes) + offset, index, adjacent);
      index += adjacent;
    } else {
      folded ^= mix_word(words.gather(index), index);
      ++index;
    }
  }
  return folded;
}

class CpuFingerprintKernel final : public FingerprintKernel {
 public:
  void launch(const Words& words, int /*slot*/, PrintCell* cell, Stream /*stream*/) override {
    cell->value = cpu_fingerprint(words);
    Outbox::publish(&cell->done, 1U);
  }
};

}  // namespace

uint64_t cpu_fingerprint(const Words& words) {
  std::atomic<uint64_t> folded = words.seed();
  cpu::parallel_for(ceil_div(words.count(), kWordsPerShare), words.count(), [&](int64_t share) {
    const int64_t first = share * kWordsPerShare;
    folded ^= fold(words, first, least(first + kWordsPerShare, words.count()));
  });
  return folded;
}

std::unique_ptr<FingerprintKernel> make_cpu_fingerprint_kernel() {
  return std::make_unique<CpuFingerprintKernel>();
}

}  // namespace aegis
