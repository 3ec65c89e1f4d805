// A check is three launches: the operands' bands, the tiles, and one CTA that picks the worst tile.
// Each finds the groups in device memory, so the grids depend on the shapes alone.
#include "backend/cuda/reduce.cuh"
#include "sensors/product/evidence.h"

namespace aegis {
namespace gpu {
namespace {

constexpr int kWarps = kThreads / kWarp;

struct FactorPair {
  Factor to;
  Factor from;
};

/// Shared memory cannot have a constructor.
template <typename Value>
struct Uninitialised {
  alignas(Value) std::byte bytes[sizeof(Value)];

  __device__ Value& operator*() { return *reinterpret_cast<Value*>(bytes); }
};

__device__ Share share_of_cta() { return {threadIdx.x, kThreads}; }

/// In a fixed order. Only the first thread gets it.
__device__ Sum cta_sum(Sum mine) {
  __shared__ double of_warps[kWarps][2];
  const Sum warp{warp_sum(mine.value), warp_sum(mine.energy)};
  __syncthreads();
  if (threadIdx.x % kWarp == 0) {
    of_warps[threadIdx.x / kWarp][0] = warp.value;
    of_warps[threadIdx.x / kWarp][1] = warp.energy;
  }
  __syncthreads();
  Sum total;
  for (int i = 0; threadIdx.x == 0 && i < kWarps; ++i) {
    total.value += of_warps[i][0];
    total.energy += of_warps[i][1];
  }
  return total;
}

__global__ void __launch_bounds__(kThreads, 2)
    product_bands_kernel(const __grid_constant__ ProductJob job) {
  const int64_t items = band_items(job.ticket.problem);
  for (int64_t item = thread_in_grid(); item < items; item += threads_in_grid())
    sum_band_item(job, item);
}

__global__ void __launch_bounds__(kThreads, 2)
    product_tiles_kernel(const __grid_constant__ ProductJob job) {
  const Tile tile = job.ticket.problem.tile(blockIdx.x);
  BlockSums sums;
  if (tile.exists()) {
    const BlockSums mine = sum_tile(job, tile, share_of_cta());
    sums.product = cta_sum(mine.product);
    sums.addend = cta_sum(mine.addend);
    sums.stored = cta_sum(mine.stored);
  }
  if (threadIdx.x == 0)
    job.records[blockIdx.x] = {sums, score(sums, job.ticket.tolerance), tile.exists()};
}

__global__ void __launch_bounds__(kThreads, 1)
    product_judge_kernel(const __grid_constant__ ProductJob job) {
  __shared__ Uninitialised<Standing> standings[kThreads];
  __shared__ Uninitialised<Outbox::Claim> claim;
  *standings[threadIdx.x] = rank_tiles(job, share_of_cta());
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) (*standings[threadIdx.x]).add(*standings[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) *claim = conclude_job(job, *standings[0]);
  __syncthreads();
  if ((*claim).letter == nullptr) return;
  const ProductProblem& problem = job.ticket.problem;
  if ((*claim).evidence != nullptr)
    copy_evidence(problem, problem.tile((*standings[0]).worst), (*claim).evidence, share_of_cta());
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) Outbox::post(*claim, flag_for(job, *standings[0]));
}

__global__ void product_copy_kernel(const __grid_constant__ FactorPair pair) {
  copy_factor(pair.to, pair.from, {thread_in_grid(), threads_in_grid()});
}

class CudaProductKernels final : public ProductKernels {
 public:
  explicit CudaProductKernels(int index) : context_(index) {
    const RelaxedScope scope(context_);
    preload(product_bands_kernel);
    preload(product_tiles_kernel);
    preload(product_judge_kernel);
    preload(product_copy_kernel);
  }

  void run(const ProductJob& job, Stream stream) override {
    const ProductProblem& problem = job.ticket.problem;
    const ContextScope scope(context_);
    launch(product_bands_kernel, ceil_div(band_items(problem), kThreads), stream, job);
    launch_grid(product_tiles_kernel, problem.tiles(), stream, job);
    launch_grid(product_judge_kernel, 1, stream, job);
  }

  void copy(const Factor& to, const Factor& from, Stream stream) override {
    const ContextScope scope(context_);
    launch(product_copy_kernel, ceil_div(from.values.size(), kThreads), stream, {to, from});
  }

 private:
  Context context_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<ProductKernels> make_cuda_product_kernels(int index) {
  return std::make_unique<gpu::CudaProductKernels>(index);
}

}  // namespace aegis
