#include "backend/cuda/elementwise.h"

#include "backend/cuda/launch.cuh"
#include "backend/cuda/runs.cuh"
#include "core/clock.h"
#include "core/outbox.h"

namespace aegis::gpu {
namespace {

struct FillParams {
  uint8_t* data;
  int64_t bytes;
  uint8_t byte;
};

struct PairParams {
  Matrices a;
  Matrices b;
  uint32_t* differ;
};

struct SpoilParams {
  Matrices part;
  Position origin;
  Fault fault;
  const Fault* armed;
};

__global__ void fill_kernel(const __grid_constant__ FillParams p) {
  const int64_t thread = thread_in_grid();
  const int64_t head = least(p.bytes, -reinterpret_cast<uintptr_t>(p.data) % 16);
  const int64_t vectors = (p.bytes - head) / 16;
  const int64_t tail = head + 16 * vectors;
  const uint32_t word = p.byte * 0x01010101U;
  if (thread < head) p.data[thread] = p.byte;
  if (tail + thread < p.bytes) p.data[tail + thread] = p.byte;
  for (int64_t i = thread; i < vectors; i += threads_in_grid()) {
    reinterpret_cast<uint4*>(p.data + head)[i] = {word, word, word, word};
  }
}

__global__ void copy_kernel(const __grid_constant__ PairParams p) {
  copy_share(p.a, p.b, thread_in_grid(), threads_in_grid());
}

__global__ void compare_kernel(const __grid_constant__ PairParams p) {
  uint32_t difference = 0;
  for_each_run(p.a, p.b, thread_in_grid(), threads_in_grid(), [&](const auto& a, const auto& b) {
    const auto left = a.load(0);
    const auto right = b.load(0);
#pragma unroll
    for (int i = 0; i < left.kWords; ++i) difference |= left.words[i] ^ right.words[i];
  });
  // The word may lie across PCIe, so a CTA writes it once.
  if (__syncthreads_or(difference != 0) != 0 && threadIdx.x == 0) *p.differ = 1;
}

__global__ void spoil_kernel(const __grid_constant__ SpoilParams p) {
  if (p.armed != nullptr && p.armed->stage == Fault::Stage::kNone) return;
  const Fault& fault = p.armed != nullptr ? *p.armed : p.fault;
  for (int64_t i = thread_in_grid(); i < p.part.size(); i += threads_in_grid()) {
    fault.spoil(p.part, p.origin, p.part.position(i));
  }
}

__global__ void signal_kernel(uint32_t* done) {
  if (threadIdx.x == 0) Outbox::publish(done, 1U);
}

__global__ void stamp_kernel(uint64_t* nanoseconds) {
  // Nothing that came before needs to be seen with it, so there is no fence.
  if (threadIdx.x == 0) *static_cast<volatile uint64_t*>(nanoseconds) = steady_nanoseconds();
}

int64_t ctas_for_runs(const Matrices& view) {
  return ceil_div(runs_in(column_major(view) ? view.transposed() : view), kThreads);
}

const KernelLoader kLoader([] {
  preload(fill_kernel);
  preload(copy_kernel);
  preload(compare_kernel);
  preload(spoil_kernel);
  preload(signal_kernel);
  preload(stamp_kernel);
});

}  // namespace

void launch_fill(void* data, uint8_t byte, size_t bytes, Stream stream) {
  const FillParams params{static_cast<uint8_t*>(data), static_cast<int64_t>(bytes), byte};
  launch(fill_kernel, ceil_div(params.bytes, 16 * kThreads), stream, params);
}

void launch_copy(const Matrices& to, const Matrices& from, Stream stream) {
  launch(copy_kernel, ctas_for_runs(to), stream, {to, from, nullptr});
}

void launch_compare(const Matrices& a, const Matrices& b, uint32_t* differ, Stream stream) {
  launch(compare_kernel, ctas_for_runs(a), stream, {a, b, differ});
}

void launch_spoil(const Matrices& part, Position origin, const Fault& fault, Stream stream,
                  const Fault* armed) {
  launch(spoil_kernel, ceil_div(part.size(), kThreads), stream, {part, origin, fault, armed});
}

void launch_signal(uint32_t* done, Stream stream) { launch(signal_kernel, 1, stream, done); }

void launch_stamp(uint64_t* nanoseconds, Stream stream) {
  launch(stamp_kernel, 1, stream, nanoseconds);
}

}  // namespace aegis::gpu
