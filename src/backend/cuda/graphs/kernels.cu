// The kernels that let a CUDA graph draw its checks and fire its drills with no help from the host.
#include "graphs/kernels.h"

#include <new>

#include "backend/cuda/elementwise.h"
#include "backend/cuda/memory.h"
#include "backend/cuda/reduce.cuh"
#include "core/outbox.h"
#include "inject/placing.h"

namespace aegis {
namespace gpu {
namespace {

/// Reading host memory takes about as long as a launch, so a check that is not drawn reads its rate
/// only once in this many replays.
constexpr int64_t kReplaysPerRate = 8;

struct Slot {
  Draw draw;
  float rate;
};

struct Table {
  int64_t step;
  Slot slots[GraphKernels::kMostChecks];
};

struct DrawParams {
  Table* table;
  CheckCell* cell;
  int index;
  uint64_t seed;
  int64_t step;
};

struct AdvanceParams {
  Table* table;
  int64_t step;
};

struct AimParams {
  Aim aim;
  const Table* table;
  int64_t step;
};

__device__ int64_t later(int64_t step, int64_t other) { return step > other ? step : other; }

/// Of a word that the host may be changing.
__device__ float current(const float& word) { return *static_cast<const volatile float*>(&word); }

__global__ void draw_kernel(const __grid_constant__ DrawParams p) {
  if (threadIdx.x != 0) return;
  Slot& slot = p.table->slots[p.index];
  Draw& draw = slot.draw;
  ReplayCounts& counts = draw.counts;
  draw.restart_clock();
  draw.cell = p.cell;
  draw.step = later(p.step, p.table->step);
  const int64_t replays = counts.drawn + counts.undrawn;
  if (replays % kReplaysPerRate == 0) slot.rate = current(p.cell->rate);
  const uint64_t hash = hash_of(p.seed, draw.step, replays);
  draw.bits = static_cast<uint32_t>(mix(hash));
  draw.widening = uniform(hash) < slot.rate ? current(p.cell->widening) : 0;
  draw.drawn = draw.widening > 0;
  if (draw.drawn) {
    p.cell->counts.drawn = ++counts.drawn;
  } else {
    p.cell->counts.undrawn = ++counts.undrawn;
  }
}

__global__ void advance_kernel(const __grid_constant__ AdvanceParams p) {
  if (threadIdx.x == 0) p.table->step = later(p.step, p.table->step);
}

/// For one thread. The random bits of this firing, or 0.
__device__ uint64_t take_chance(const Aim& aim, int64_t step) {
  if (step < aim.first_step || (aim.when == Aim::When::kOnce && step > aim.first_step)) return 0;
  DrillCell& cell = *aim.cell;
  if (Outbox::load(&cell.closed) != 0) return 0;
  const uint64_t draw = hash_of(aim.seed, step, cell.chances++) | 1;
  if (aim.when == Aim::When::kOnce) return cell.fired == 0 ? draw : 0;
  return aim.when == Aim::When::kAlways || uniform(draw) < aim.rate ? draw : 0;
}

/// Of the finite values, for every thread of the CTA.
__device__ __forceinline__ double rms_of(const Matrices& values) {
  __shared__ double totals[2][kThreads / kWarp];
  double energy = 0;
  double count = 0;
  for (int64_t i = threadIdx.x; i < values.size(); i += kThreads) {
    const double value = values.value(values.position(i));
    energy += is_finite(value) ? value * value : 0;
    count += is_finite(value) ? 1 : 0;
  }
  energy = warp_sum(energy);
  count = warp_sum(count);
  if (threadIdx.x % kWarp == 0) {
    totals[0][threadIdx.x / kWarp] = energy;
    totals[1][threadIdx.x / kWarp] = count;
  }
  __syncthreads();
  energy = count = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) {
    energy += totals[0][warp];
    count += totals[1][warp];
  }
  return count == 0 ? 0 : sqrt(energy / count);
}

/// For the whole CTA. Returns the first attempt that changes a value, or -1.
__device__ __forceinline__ int64_t first_place(const Matrices& clean, DType dtype, Fault fault,
                                               uint64_t draw) {
  __shared__ bool changes[kThreads];
  for (int64_t first = 0; first < clean.size(); first += kThreads) {
    changes[threadIdx.x] = try_place(fault, clean, dtype, draw, first + threadIdx.x);
    if (__syncthreads_or(changes[threadIdx.x]) == 0) continue;
    int thread = 0;
    while (!changes[thread]) ++thread;
    return first + thread;
  }
  return -1;
}

/// One CTA.
__global__ __launch_bounds__(kThreads, 1) void aim_kernel(const __grid_constant__ AimParams p) {
  __shared__ uint64_t draw;
  const Aim& aim = p.aim;
  DrillCell& cell = *aim.cell;
  if (threadIdx.x == 0) {
    aim.armed->stage = Fault::Stage::kNone;
    draw = take_chance(aim, later(p.step, p.table->step));
  }
  __syncthreads();
  if (draw == 0) return;

  const bool stuck = __syncthreads_or(threadIdx.x == 0 && cell.stuck) != 0;
  const Matrices clean = aim.written.clip(aim.clean);
  Fault fault = aim.fault;
  int64_t attempt = 0;
  if (!stuck) {
    if (aim.random_bits > 0) fault.mask = random_mask(aim.random_bits, draw);
    if (fault.effect == Fault::Effect::kAdd) fault.amount *= rms_of(clean);
    attempt = first_place(clean, aim.dtype, fault, draw);
  }
  if (attempt < 0 || threadIdx.x != 0) return;
  if (!stuck) {
    try_place(fault, clean, aim.dtype, draw, attempt);
    fault.previous.data = nullptr;
    cell.fault = fault;
    cell.stuck = aim.when == Aim::When::kAlways;
  }
  new (aim.armed) Fault(cell.fault);
  aim.armed->previous = aim.fault.previous;
  Outbox::publish(&cell.fired, cell.fired + 1);
}

const KernelLoader kLoader([] {
  preload(draw_kernel);
  preload(advance_kernel);
  preload(aim_kernel);
});

class CudaGraphKernels final : public GraphKernels {
 public:
  explicit CudaGraphKernels(int index) : context_(index), memory_(context_) {
    memory_.keep_forever();
    table_ = reinterpret_cast<Table*>(memory_.on_device(sizeof(Table)));
    cells_ = reinterpret_cast<CheckCell*>(memory_.pinned(kMostChecks * sizeof(CheckCell)));
  }

  uint64_t capture_id(Stream stream) override {
    const ContextScope scope(context_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id),
          "asking about a capture");
    return id;
  }

  [[nodiscard]] CheckCell& cell(int index) const override { return cells_[index]; }

  Draw* draw(int index, uint64_t seed, int64_t step, Stream stream) override {
    const ContextScope scope(context_);
    launch(draw_kernel, 1, stream, {table_, cells_ + index, index, seed, step});
    return &table_->slots[index].draw;
  }

  void advance(int64_t step, Stream stream) override {
    const ContextScope scope(context_);
    launch(advance_kernel, 1, stream, {table_, step});
  }

  void aim(const Aim& aim, int64_t step, Stream stream) override {
    const ContextScope scope(context_);
    launch(aim_kernel, 1, stream, {aim, table_, step});
  }

  void spoil(const Matrices& target, const Fault* armed, Stream stream) override {
    const ContextScope scope(context_);
    launch_spoil(target, {}, {}, stream, armed);
  }

 private:
  Context context_;
  Memory memory_;
  Table* table_ = nullptr;
  CheckCell* cells_ = nullptr;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<GraphKernels> make_cuda_graph_kernels(int index) {
  return std::make_unique<gpu::CudaGraphKernels>(index);
}

}  // namespace aegis
