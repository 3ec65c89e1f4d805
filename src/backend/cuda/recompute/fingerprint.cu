// One launch per fingerprint: CTAs fold into a slot in device memory, and the last one publishes.
#include "backend/cuda/launch.cuh"
#include "backend/cuda/memory.h"
#include "core/outbox.h"
#include "sensors/recompute/kernels.h"

namespace aegis {
namespace gpu {
namespace {

/// Loads that each thread has in flight, which is what keeps the memory busy.
constexpr int kUnroll = 4;

/// Zero between launches.
struct Slot {
  unsigned long long folded;
  unsigned arrived;
};

struct FingerprintParams {
  Words words;
  /// The leading words that can be loaded as aligned pairs, counted in pairs.
  int64_t pairs;
  Slot* slot;
  PrintCell* cell;
};

template <bool kDense>
__device__ __forceinline__ uint64_t fold_pairs(const Words& words, int64_t pairs) {
  const int64_t per_run = words.run_bytes / 16;
  const int64_t stride = threads_in_grid();
  uint64_t folded = 0;
  for (int64_t first = thread_in_grid(); first < pairs; first += kUnroll * stride) {
    ulonglong2 loaded[kUnroll] = {};
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int64_t pair = first + i * stride;
      if (pair >= pairs) continue;
      const std::byte* run = kDense ? words.data : words.run(pair / per_run);
      loaded[i] = reinterpret_cast<const ulonglong2*>(run)[kDense ? pair : pair % per_run];
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int64_t pair = first + i * stride;
      if (pair >= pairs) continue;
      folded ^= mix_word(loaded[i].x, 2 * pair) ^ mix_word(loaded[i].y, 2 * pair + 1);
    }
  }
  return folded;
}

template <bool kDense>
__global__ void fingerprint_kernel(const __grid_constant__ FingerprintParams p) {
  uint64_t folded = fold_pairs<kDense>(p.words, p.pairs);
  for (int64_t i = 2 * p.pairs + thread_in_grid(); i < p.words.count(); i += threads_in_grid())
    folded ^= mix_word(p.words.gather(i), i);

  __shared__ uint64_t of_warps[kThreads / kWarp];
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    folded ^= __shfl_xor_sync(kAllLanes, folded, distance);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = folded;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) folded ^= of_warps[warp];

  atomicXor(&p.slot->folded, static_cast<unsigned long long>(folded));
  __threadfence();
  if (atomicAdd(&p.slot->arrived, 1U) + 1 != gridDim.x) return;
  __threadfence();
  p.cell->value = Outbox::load(&p.slot->folded) ^ p.words.seed();
  *p.slot = {};
  Outbox::publish(&p.cell->done, 1U);
}

int64_t aligned_pairs(const Words& words) {
  auto offsets = reinterpret_cast<uintptr_t>(words.data);
  for (int dim = 0; dim < words.rank; ++dim) offsets |= words.strides[dim] | words.run_bytes;
  return offsets % 16 == 0 ? words.bytes / 16 : 0;
}

const KernelLoader kLoader([] {
  preload(fingerprint_kernel<true>);
  preload(fingerprint_kernel<false>);
});

class CudaFingerprintKernel final : public FingerprintKernel {
 public:
  explicit CudaFingerprintKernel(int index) : context_(index), memory_(context_) {
    // Freeing waits for the device, which may never finish at the end of a failed job.
    memory_.keep_forever();
    slots_ = reinterpret_cast<Slot*>(memory_.on_device(kSlots * sizeof(Slot)));
  }

  void launch(const Words& words, int slot, PrintCell* cell, Stream stream) override {
    const int64_t pairs = aligned_pairs(words);
    const int64_t threads = pairs > 0 ? ceil_div(pairs, kUnroll) : words.count();
    const ContextScope scope(context_);
    // An empty tensor takes one CTA too, to publish.
    gpu::launch(words.rank == 0 ? fingerprint_kernel<true> : fingerprint_kernel<false>,
                threads / kThreads + 1, stream, {words, pairs, slots_ + slot, cell});
  }

 private:
  Context context_;
  Memory memory_;
  Slot* slots_ = nullptr;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<FingerprintKernel> make_cuda_fingerprint_kernel(int index) {
  return std::make_unique<gpu::CudaFingerprintKernel>(index);
}

}  // namespace aegis
